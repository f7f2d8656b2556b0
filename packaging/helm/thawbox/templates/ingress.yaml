{{- with .Values.ingress }}
{{- if .domain }}
{{- $hosts := printf "*.%s" .domain | quote -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "thawbox.metadata" $ | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ $hosts }}]
      {{- with .tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ $hosts }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: { name: {{ quote $.Release.Name }}, port: { name: http } }
{{- end }}
{{- end }}
