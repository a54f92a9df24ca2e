{{/* What the relay's pod and the migration's have in common. Takes `root`, and `settings`, the name of their ConfigMap. */}}

{{- define "outbox-relay.pod" -}}
automountServiceAccountToken: false
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- if or .root.Values.settings .root.Values.volumes }}
volumes:
  {{- if .root.Values.settings }}
  - { name: settings, configMap: { name: {{ .settings }} } }
  {{- end }}
  {{- with .root.Values.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "outbox-relay.container" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- if .Values.settings }}
env:
  - { name: OUTBOX_CONFIG, value: /etc/outbox-relay/outbox-relay.toml }
{{- end }}
{{- if or .Values.settings .Values.volumeMounts }}
volumeMounts:
  {{- if .Values.settings }}
  - { name: settings, mountPath: /etc/outbox-relay, readOnly: true }
  {{- end }}
  {{- with .Values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{/* Also takes `annotations`. */}}
{{- define "outbox-relay.settings" -}}
{{- if .root.Values.settings }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .settings }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  outbox-relay.toml: {{ .root.Values.settings | quote }}
{{- end }}
{{- end }}
