# Both are kept, since the pods need them to store their sandboxes after `helm uninstall`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
rules:
  - apiGroups: [thawbox.internal]
    resources: [servers, sandboxes, claims, templates, records]
    verbs: [get, list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote .Release.Name }} }
subjects:
  - { kind: ServiceAccount, name: {{ quote .Release.Name }}, namespace: {{ quote .Release.Namespace }} }
