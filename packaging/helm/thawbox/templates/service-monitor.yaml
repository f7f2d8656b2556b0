{{- if .Values.metrics.serviceMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.metrics.labels }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "thawbox.selector" . | nindent 6 }}
  endpoints:
    - port: http
      authorization:
        credentials: { name: {{ include "thawbox.keySecret" . }}, key: api-key }
{{- end }}
