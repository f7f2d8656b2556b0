apiVersion: v1
kind: Service
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  # There is no other pod. While its store is down, clients must still reach their sandboxes to extend them.
  publishNotReadyAddresses: true
  selector:
    {{- include "thawbox.selector" . | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
