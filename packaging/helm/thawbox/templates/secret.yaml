{{- if not .Values.keys.secret }}
{{- $new := printf "e2b_%s" (randBytes 32 | sha256sum | trunc 40) | b64enc -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  api-key: {{ lookup "v1" "Secret" .Release.Namespace .Release.Name | dig "data" "api-key" $new }}
{{- end }}
