# Made from deploy/helm by scripts/manifests.
# For the Prometheus Operator. A pod's `outbox-relay` label names its outboxes, and becomes `job`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: outbox-relay
spec:
  jobLabel: outbox-relay
  selector:
    matchExpressions:
      - { key: outbox-relay, operator: Exists }
  podMetricsEndpoints:
    - { port: outbox-http, interval: 15s }
