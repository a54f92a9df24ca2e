{{- $pod := dict "root" . "settings" .Release.Name -}}
# The relay on its own. With one outbox, one replica publishes and the others stand by.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: { app: {{ .Release.Name | quote }} }
  template:
    metadata:
      labels: { app: {{ .Release.Name | quote }}, outbox-relay: {{ .Values.job | default .Release.Name | quote }} }
      {{- with .Values.settings }}
      annotations: { checksum/settings: {{ sha256sum . | quote }} }
      {{- end }}
    spec:
      {{- include "outbox-relay.pod" $pod | nindent 6 }}
      containers:
        - name: outbox-relay
          args: [run, --wait-for-schema]
          envFrom:
            - secretRef: { name: {{ .Values.secret | quote }} } # DATABASE_URL and AMQP_URL
          ports:
            - { name: outbox-http, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: 9464 }
            timeoutSeconds: 3
          readinessProbe:
            httpGet: { path: /readyz, port: 9464 }
          resources: # see docs/performance.md
            {{- toYaml .Values.resources | nindent 12 }}
          {{- include "outbox-relay.container" . | nindent 10 }}
{{- include "outbox-relay.settings" $pod }}
