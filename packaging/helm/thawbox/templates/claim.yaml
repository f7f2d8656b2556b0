{{- if not .Values.storage.claim -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.storage.class }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.storage.size }}
{{- end }}
