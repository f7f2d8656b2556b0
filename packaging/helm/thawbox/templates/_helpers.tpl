{{- define "thawbox.selector" -}}
app.kubernetes.io/name: thawbox
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* Every object has the release's name. */}}
{{- define "thawbox.metadata" -}}
name: {{ quote .Release.Name }}
namespace: {{ quote .Release.Namespace }}
labels:
  {{- include "thawbox.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "thawbox.keySecret" -}}
{{ .Values.keys.secret | default .Release.Name | quote }}
{{- end }}
