apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxes.thawbox.internal
spec:
  group: thawbox.internal
  scope: Namespaced
  names: { kind: Sandbox, singular: sandbox, plural: sandboxes, categories: [thawbox] }
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A sandbox, and the server that owns it.
          type: object
          required: [spec]
          properties:
            # Helm never upgrades this definition, so it must admit the fields of later releases.
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              # A null in one of these is dropped, and so is not printed.
              properties:
                tenant: { type: string }
                state: { type: string }
                node: { type: string }
                server: { type: string }
      additionalPrinterColumns:
        - { name: Tenant, type: string, jsonPath: .spec.tenant }
        - { name: Template, type: string, jsonPath: .spec.template }
        - { name: State, type: string, jsonPath: .spec.state }
        - { name: Node, type: string, jsonPath: .spec.node }
        - { name: Server, type: string, jsonPath: .spec.server, priority: 1 }
        - { name: Epoch, type: integer, jsonPath: .spec.epoch, priority: 1 }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
