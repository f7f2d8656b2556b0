{{- if not .Values.keys.secret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace .Release.Name -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
  annotations:
    # Without the cluster's key, nothing in S3 can be read.
    helm.sh/resource-policy: keep
data:
  api-key: {{ dig "data" "api-key" (printf "e2b_%s" (randBytes 32 | sha256sum | trunc 40) | b64enc) $existing }}
  cluster-key: {{ dig "data" "cluster-key" (randBytes 32 | b64enc) $existing }}
{{- end }}
