{{- $serve := .Values.config.serve | default dict }}
{{- range list "listen" "keys" "tls" "generate_certificate" }}
{{- if hasKey $serve . }}
{{- fail (printf "config.serve.%s cannot be set: use the values service, keys and ingress" .) }}
{{- end }}
{{- end }}
{{- if eq (toString $serve.on_shutdown) "keep" }}
{{- fail "config.serve.on_shutdown cannot be keep, because running sandboxes end with their pod" }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
data:
  config.json: {{ toJson .Values.config | quote }}
