image:
  repository: outbox-relay
  # The chart's appVersion if empty.
  tag: ""
  pullSecrets: []

# With one outbox, one publishes and the others stand by. Many outboxes are spread over them.
replicas: 2

# Names this deployment's outboxes in Prometheus, as `job`. The release's name if empty.
job: ""

# An existing secret with DATABASE_URL, AMQP_URL and any OUTBOX__ variables.
secret: outbox-relay

# The text of a settings file. Keep passwords out of it: use the secret, or files in `volumes`.
settings: ""
volumes: []
volumeMounts: []

# See docs/performance.md.
resources:
  requests: { cpu: 20m, memory: 32Mi }
  limits: { memory: 384Mi }

migrate:
  enabled: true
  # An existing secret with the DATABASE_URL of a role that may create the schema.
  secret: outbox-migrate
  # Such as [--grants, relay=outbox_relay].
  args: []
  # Runs it before each install and upgrade.
  hook: true

# For the Prometheus Operator.
podMonitor:
  enabled: false
  # Also scrapes the other relays of the namespace, such as sidecars.
  allRelays: false
