apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: servers.thawbox.internal
spec:
  group: thawbox.internal
  scope: Namespaced
  names: { kind: Server, singular: server, plural: servers, categories: [thawbox] }
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: One run of a server, which counts as alive while this exists.
          type: object
          required: [spec]
          properties:
            # Helm never upgrades this definition, so it must admit the fields of later releases.
            spec: { type: object, x-kubernetes-preserve-unknown-fields: true }
      additionalPrinterColumns:
        - { name: Pod, type: string, jsonPath: .spec.pod }
        - { name: Node, type: string, jsonPath: .spec.node }
        - { name: Ready, type: boolean, jsonPath: .spec.ready }
        - { name: Capacity, type: integer, jsonPath: .spec.maxSandboxes }
        - { name: CPU, type: string, jsonPath: .spec.cpu, priority: 1 }
        - { name: Format, type: integer, jsonPath: .spec.format, priority: 1 }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
