{{- $serve := .Values.config.serve | default dict }}
{{- range list "listen" "keys" "tls" "generate_certificate" }}
{{- if hasKey $serve . }}
{{- fail (printf "config.serve.%s cannot be set: use the values service, keys and ingress" .) }}
{{- end }}
{{- end }}
{{- if ne (toString ($serve.on_shutdown | default "pause")) "pause" }}
{{- fail "config.serve.on_shutdown must be pause, because a pod that ends hands its sandboxes on" }}
{{- end }}
{{- range list "name" "storage" }}
{{- if hasKey ($serve.cluster | default dict) . }}
{{- fail (printf "config.serve.cluster.%s cannot be set: it comes from the release's name and the value storage" .) }}
{{- end }}
{{- end }}
{{- $storage := required "set storage to s3://BUCKET, or to a folder in it" .Values.storage }}
{{- $config := merge (dict "serve" (dict "cluster" (dict "name" .Release.Name "storage" $storage))) .Values.config -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
data:
  config.json: {{ toJson $config | quote }}
