apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
# It is only an identity for the cloud. The server does not talk to Kubernetes.
automountServiceAccountToken: false
