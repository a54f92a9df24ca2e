# promtool test rules deploy/prometheus/alerts_test.yml
# All is well for ten minutes. Then each job but `well` gets one fault.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - { series: 'outbox_oldest_pending_age_seconds{job="well"}', values: 0x10 400 0x20 }
      - { series: 'outbox_oldest_pending_age_seconds{job="late"}', values: 0x10 60+60x20 }

      - { series: 'outbox_messages{job="well", state="pending"}', values: 5x30 }
      - { series: 'outbox_published_total{job="well", instance="a"}', values: 0+9x30 }
      - { series: 'outbox_published_total{job="well", instance="b"}', values: 0x30 }
      - { series: 'outbox_messages{job="stuck", state="pending"}', values: 0x10 5x20 }
      - { series: 'outbox_published_total{job="stuck"}', values: 7x30 }

      - { series: 'outbox_messages{job="well", state="dead"}', values: 0x30 }
      - { series: 'outbox_messages{job="dead", state="dead"}', values: 0x10 1x20 }

      - { series: 'outbox_publish_failures_total{job="well", reason="returned"}', values: 0x17 1x12 }
      - { series: 'outbox_publish_failures_total{job="unbound", reason="returned"}', values: 0x10 1+1x20 }

      - { series: 'outbox_broker_blocked{job="well"}', values: 0x30 }
      - { series: 'outbox_broker_blocked{job="blocked"}', values: 0x10 1x20 }

      - { series: 'outbox_destinations_shut{job="well", reason="nacked"}', values: 0x10 1 1 0x18 }
      - { series: 'outbox_destinations_shut{job="full", reason="nacked"}', values: 0x10 1x20 }
      - { series: 'outbox_publish_failures_total{job="picky", reason="unmarked"}', values: 0x10 1+1x20 }
      - { series: 'outbox_replay_rows_left{job="replaying"}', values: 0x10 5x20 }
      - { series: 'outbox_replayed_total{job="replaying"}', values: 3x30 }

      - { series: 'outbox_partitions_owned{job="well", instance="a"}', values: 1x30 }
      - { series: 'outbox_partitions_owned{job="well", instance="b"}', values: 0x30 }
      - { series: 'outbox_broker_up{job="well", instance="a"}', values: 1x30 }
      - { series: 'outbox_database_up{job="well", instance="a"}', values: 1x30 }
      - { series: 'outbox_partitions_owned{job="cut-off"}', values: 1x30 }
      - { series: 'outbox_broker_up{job="cut-off"}', values: 1x10 0x20 }
      - { series: 'outbox_database_up{job="cut-off"}', values: 1x30 }
      - { series: 'outbox_partitions_owned{job="gone"}', values: 1x10 stale }
      - { series: 'outbox_broker_up{job="gone"}', values: 1x10 stale }
      - { series: 'outbox_database_up{job="gone"}', values: 1x10 stale }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (alertname, job) (max_over_time(ALERTS{alertstate="firing"}[30m]))
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="OutboxOldRow", job="late"}', value: 1 }
          - { labels: '{alertname="OutboxNoProgress", job="stuck"}', value: 1 }
          - { labels: '{alertname="OutboxDeadRows", job="dead"}', value: 1 }
          - { labels: '{alertname="OutboxReturns", job="unbound"}', value: 1 }
          - { labels: '{alertname="OutboxDestinationShut", job="full"}', value: 1 }
          - { labels: '{alertname="OutboxUnmarkedRows", job="picky"}', value: 1 }
          - { labels: '{alertname="OutboxReplayStuck", job="replaying"}', value: 1 }
          - { labels: '{alertname="OutboxBrokerBlocked", job="blocked"}', value: 1 }
          - { labels: '{alertname="OutboxNoActiveReplica", job="cut-off"}', value: 1 }
          - { labels: '{alertname="OutboxNoActiveReplica", job="gone"}', value: 1 }

  # The broker is away during a pause. Job `ended` resumes after half an hour, and needs four minutes to catch up.
  - interval: 1m
    input_series:
      - { series: 'outbox_pause_start_time_seconds{job="long", exchange="*", paused_by="oncall"}', values: 0x130 }
      - { series: 'outbox_paused{job="long"}', values: 1x130 }
      - { series: 'outbox_messages{job="long", state="pending"}', values: 0+5x130 }
      - { series: 'outbox_paused_rows{job="long"}', values: 0+5x130 }
      - { series: 'outbox_published_total{job="long"}', values: 7x130 }
      - { series: 'outbox_partitions_owned{job="long"}', values: 1x130 }
      - { series: 'outbox_database_up{job="long"}', values: 1x130 }
      - { series: 'outbox_broker_up{job="long"}', values: 0x130 }
      - { series: 'outbox_broker_blocked{job="long"}', values: 1x130 }
      - { series: 'outbox_destinations_shut{job="long", reason="timeout"}', values: 1x130 }
      - { series: 'outbox_paused_rows{job="ended"}', values: 0+5x30 0x99 }
      - { series: 'outbox_oldest_pending_age_seconds{job="ended"}', values: 0x30 1800 1400 900 400 0x95 }
    promql_expr_test:
      - expr: count by (alertname) (max_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 119m
        exp_samples: []
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 125m
        exp_samples:
          - { labels: '{alertname="OutboxPauseForgotten", job="long"}', value: 1 }

  - interval: 1m
    input_series: []
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="OutboxNoActiveReplica"}', value: 1 }

  # Relays that run an inbox alone.
  - interval: 1m
    input_series:
      - { series: 'outbox_partitions_owned{job="in"}', values: 0x130 }
      - { series: 'outbox_inbox_only{job="in"}', values: 1x130 }
      - { series: 'outbox_inbox_taking{job="in", queue="well", instance="a"}', values: 1x130 }
      - { series: 'outbox_inbox_taking{job="in", queue="well", instance="b"}', values: 0x130 }
      - { series: 'outbox_inbox_taking{job="in", queue="cut"}', values: 0x130 }
      - { series: 'outbox_inbox_taking{job="in", queue="paused"}', values: 0x130 }
      - { series: 'outbox_inbox_paused{job="in", queue="paused"}', values: 1x130 }
      - { series: 'outbox_inbox_oldest_age_seconds{job="in", queue="late"}', values: 0+60x130 }
      - { series: 'outbox_inbox_messages{job="in", queue="poisoned", state="dead"}', values: 1x130 }
    promql_expr_test:
      - expr: count by (alertname, queue) (ALERTS{alertstate="firing"})
        eval_time: 125m
        exp_samples:
          - { labels: '{alertname="OutboxInboxNotTaken", queue="cut"}', value: 1 }
          - { labels: '{alertname="OutboxInboxPauseForgotten", queue="paused"}', value: 1 }
          - { labels: '{alertname="OutboxInboxOldRow", queue="late"}', value: 1 }
          - { labels: '{alertname="OutboxInboxDeadRows", queue="poisoned"}', value: 1 }

  # Many outboxes, and a pattern that has none yet.
  - interval: 1m
    input_series:
      - { series: 'outbox_partitions_owned{job="new"}', values: 0x10 }
      - { series: 'outbox_outboxes{job="new", state="resting"}', values: 0x10 }
      - { series: 'outbox_named_failing{job="many", outbox="sound"}', values: 0x10 }
      - { series: 'outbox_named_failing{job="many", outbox="locked"}', values: 1x10 }
      - { series: 'outbox_databases_down{job="many"}', values: 1x10 }
      - { series: 'outbox_named_broker_up{job="many", broker="far", instance="a"}', values: 0x10 }
      - { series: 'outbox_named_broker_up{job="many", broker="near", instance="a"}', values: 0x10 }
      - { series: 'outbox_named_broker_up{job="many", broker="near", instance="b"}', values: 1x10 }
    promql_expr_test:
      - expr: count by (alertname, outbox, broker) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="OutboxFailing", outbox="locked"}', value: 1 }
          - { labels: '{alertname="OutboxDatabaseDown"}', value: 1 }
          - { labels: '{alertname="OutboxBrokerDown", broker="far"}', value: 1 }
