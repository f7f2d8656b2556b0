apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: records.thawbox.internal
spec:
  group: thawbox.internal
  scope: Namespaced
  names: { kind: Record, singular: record, plural: records, categories: [thawbox] }
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A tenant's secret, which is encrypted, or the name of its volume.
          type: object
          required: [spec]
          properties:
            # Helm never upgrades this definition, so it must admit the fields of later releases.
            spec: { type: object, x-kubernetes-preserve-unknown-fields: true }
      additionalPrinterColumns:
        - { name: Type, type: string, jsonPath: .spec.type }
        - { name: Tenant, type: string, jsonPath: .spec.tenant }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
