apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: claims.thawbox.internal
spec:
  group: thawbox.internal
  scope: Namespaced
  names: { kind: Claim, singular: claim, plural: claims, categories: [thawbox] }
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: Something that only one can have, such as a session or a place under a tenant's ceiling.
          type: object
          required: [spec]
          properties:
            # Helm never upgrades this definition, so it must admit the fields of later releases.
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              # A null in one of these is dropped, and so is not printed.
              properties:
                sandbox: { type: string }
      additionalPrinterColumns:
        - { name: Purpose, type: string, jsonPath: .spec.purpose }
        - { name: Tenant, type: string, jsonPath: .spec.tenant }
        - { name: Sandbox, type: string, jsonPath: .spec.sandbox }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
