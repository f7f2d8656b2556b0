apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: templates.thawbox.internal
spec:
  group: thawbox.internal
  scope: Namespaced
  names: { kind: Template, singular: template, plural: templates, categories: [thawbox] }
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A snapshot or an image that sandboxes start from.
          type: object
          required: [spec]
          properties:
            # Helm never upgrades this definition, so it must admit the fields of later releases.
            spec: { type: object, x-kubernetes-preserve-unknown-fields: true }
      additionalPrinterColumns:
        - { name: Type, type: string, jsonPath: .spec.type }
        - { name: Template, type: string, jsonPath: .spec.name }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
