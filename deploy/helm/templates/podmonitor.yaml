{{- if .Values.podMonitor.enabled -}}
# For the Prometheus Operator. A pod's `outbox-relay` label names its outboxes, and becomes `job`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
spec:
  jobLabel: outbox-relay
  selector:
    {{- if .Values.podMonitor.allRelays }}
    matchExpressions:
      - { key: outbox-relay, operator: Exists }
    {{- else }}
    matchLabels: { app: {{ .Release.Name | quote }} }
    {{- end }}
  podMetricsEndpoints:
    - { port: outbox-http, interval: 15s }
{{- end }}
