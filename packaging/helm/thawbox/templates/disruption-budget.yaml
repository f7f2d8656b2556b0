apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "thawbox.selector" . | nindent 6 }}
