apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
  # It is kept, as its role is.
  annotations: {{ merge (dict "helm.sh/resource-policy" "keep") .Values.serviceAccount.annotations | toJson }}
