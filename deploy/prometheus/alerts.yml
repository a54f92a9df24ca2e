# The replicas that share a table must share a `job` label, and those of another table must not.
groups:
  - name: outbox-relay
    rules:
      - alert: OutboxOldRow
        # Rows do not count while they wait for a pause, and get five minutes to go after it.
        expr: >
          max by (job) (outbox_oldest_pending_age_seconds) > 300
          unless max by (job) (outbox_paused_rows offset 5m) > max by (job) (outbox_paused_rows)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A row has been due for more than five minutes.
          runbook: docs/runbook.md#rows-are-late

      - alert: OutboxNoProgress
        expr: >
          (max by (job) (outbox_messages{state="pending"}) > 0
          unless max by (job) (outbox_messages{state="pending"}) <= max by (job) (outbox_paused_rows))
          and sum by (job) (rate(outbox_published_total[2m])) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Rows are pending and none is being published.
          runbook: docs/runbook.md#nothing-is-published

      - alert: OutboxDeadRows
        expr: max by (job) (outbox_messages{state="dead"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Rows are dead, and hold their keys until someone retries or discards them.
          runbook: docs/runbook.md#rows-are-dead

      - alert: OutboxReturns
        expr: sum by (job) (rate(outbox_publish_failures_total{reason="returned"}[3m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The broker keeps returning messages that no queue is bound to.
          runbook: docs/runbook.md#rows-are-returned

      - alert: OutboxBrokerBlocked
        expr: max by (job) (outbox_broker_blocked) == 1 unless max by (job) (outbox_paused) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A memory or disk alarm on the broker is blocking publishers.
          runbook: docs/runbook.md#the-broker-is-blocked

      - alert: OutboxDestinationShut
        expr: max by (job, reason) (outbox_destinations_shut) > 0 unless on (job) max by (job) (outbox_paused) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A queue is full or silent, or an exchange is forbidden, and its rows are waiting.
          runbook: docs/runbook.md#a-destination-is-shut

      - alert: OutboxUnmarkedRows
        expr: sum by (job) (rate(outbox_publish_failures_total{reason="unmarked"}[3m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The table keeps refusing to have delivered rows marked.
          runbook: docs/runbook.md#rows-cannot-be-marked

      - alert: OutboxPauseForgotten
        expr: time() - min by (job, exchange, paused_by, reason) (outbox_pause_start_time_seconds) > 2 * 3600
        labels: { severity: warning }
        annotations:
          summary: A pause has lasted for more than two hours.
          runbook: docs/runbook.md#the-broker-needs-maintenance

      - alert: OutboxReplayStuck
        expr: >
          max by (job) (outbox_replay_rows_left) > 0 and sum by (job) (rate(outbox_replayed_total[5m])) == 0
          unless max by (job) (outbox_pause_start_time_seconds)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A replay has rows left and sends none.
          runbook: docs/runbook.md#a-consumer-lost-messages

      # The look back catches one job whose relays have all gone; `absent` catches the last job.
      - alert: OutboxNoActiveReplica
        expr: >
          (count by (job) (last_over_time(outbox_partitions_owned[6h]))
          unless max by (job) (outbox_partitions_owned * outbox_broker_up * outbox_database_up) > 0
          unless max by (job) (outbox_paused * outbox_database_up) > 0
          unless max by (job) (outbox_inbox_only) == 1
          unless sum by (job) (outbox_outboxes) == 0)
          or absent_over_time(outbox_partitions_owned[6h])
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No relay has both a partition and its two links.
          runbook: docs/runbook.md#no-replica-is-active

      # The relay names only its worst outboxes, which bounds these.
      - alert: OutboxFailing
        expr: max by (job, outbox) (outbox_named_failing) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: One of many outboxes is broken, locked or not migrated.
          runbook: docs/runbook.md#one-of-many-is-failing

      - alert: OutboxDatabaseDown
        expr: min by (job) (outbox_databases_down) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Each replica lacks one of the outboxes' databases.
          runbook: docs/runbook.md#one-of-many-is-failing

      - alert: OutboxBrokerDown
        expr: max by (job, broker) (outbox_named_broker_up) == 0 unless on (job) max by (job) (outbox_paused) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica can publish to one of several brokers.
          runbook: docs/runbook.md#one-of-many-is-failing

      - alert: OutboxInboxNotTaken
        expr: max by (job, queue) (outbox_inbox_taking) == 0 unless max by (job, queue) (outbox_inbox_paused) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No relay moves this queue into the inbox.
          runbook: docs/runbook.md#a-queue-does-not-reach-the-inbox

      - alert: OutboxInboxPauseForgotten
        expr: max by (job, queue) (outbox_inbox_paused) == 1
        for: 2h
        labels: { severity: warning }
        annotations:
          summary: A queue's intake has been paused for two hours.
          runbook: docs/runbook.md#a-queue-does-not-reach-the-inbox

      - alert: OutboxInboxOldRow
        expr: max by (job, queue) (outbox_inbox_oldest_age_seconds) > 300
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A row of the inbox has waited for more than five minutes.
          runbook: docs/runbook.md#the-inbox-is-not-worked-off

      - alert: OutboxInboxDeadRows
        expr: max by (job, queue) (outbox_inbox_messages{state="dead"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Rows of the inbox are dead, and hold their keys.
          runbook: docs/runbook.md#the-inbox-is-not-worked-off
