image:
  # Where you have pushed the image that `scripts/package --image` builds.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# What `thawbox serve --config` takes.
config:
  # The pod moves between nodes, and takes its paused sandboxes along.
  cpu_baseline: x86-64-v3

keys:
  # A Secret with the operator's key under `api-key`. By default, the chart makes one.
  secret: ""
  # A Secret with the file of the tenants' keys under `keys`.
  tenantsSecret: ""

# A device plugin's resources for /dev/kvm and /dev/userfaultfd, such as {squat.ai/kvm: 1}.
# With any, the pod is not privileged.
devices: {}
# That of a pod which is not privileged. The default forbids user namespaces, and so one layer of the jail.
seccompProfile: { type: RuntimeDefault }

# For the paused sandboxes, snapshots, images and audit logs, and the disks of running sandboxes.
storage:
  size: 100Gi
  class: ""
  # A PersistentVolumeClaim of your own, in the place of the chart's.
  claim: ""

# The most that /dev/shm holds: the memory that sandboxes share. It counts as the pod's memory.
sharedMemory: 4Gi

service:
  type: ClusterIP
  port: 7070

ingress:
  # Clients get this as E2B_DOMAIN. With one, there is an Ingress for *.DOMAIN.
  domain: ""
  className: ""
  # A Secret with a certificate for *.DOMAIN.
  tlsSecret: ""
  annotations: {}

metrics:
  # For the Prometheus Operator.
  serviceMonitor: false
  labels: {}

serviceAccount:
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}

# A server exits at most 120 s after its drain, so raise this with config.serve.drain.
terminationGracePeriodSeconds: 150

# As in a container or a pod.
env: []
envFrom: []
resources: {}
nodeSelector: {}
tolerations: []
affinity: {}
