{{- if .Values.migrate.enabled -}}
{{- $name := printf "%s-migrate" (trimSuffix "-relay" .Release.Name) -}}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
{{- /* A hook runs before the release's own ConfigMap is there. */ -}}
{{- $first := ternary (merge (dict "helm.sh/hook-weight" "-1") $hook) dict .Values.migrate.hook -}}
{{- $pod := dict "root" . "settings" $name "annotations" $first -}}
# Run this with each new version, as a role that may create the schema.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  {{- if .Values.migrate.hook }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
  {{- end }}
spec:
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      {{- include "outbox-relay.pod" $pod | nindent 6 }}
      containers:
        - name: migrate
          args: {{ prepend .Values.migrate.args "migrate" | toJson }}
          envFrom:
            - secretRef: { name: {{ .Values.migrate.secret | quote }} } # DATABASE_URL
          resources:
            requests: { cpu: 20m, memory: 16Mi }
            limits: { memory: 128Mi }
          {{- include "outbox-relay.container" . | nindent 10 }}
{{- include "outbox-relay.settings" $pod }}
{{- end }}
