image:
  # Where you have pushed the image that `scripts/package --image` builds.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# s3://BUCKET or a folder in it, for paused sandboxes, snapshots, images and audit logs.
# Its endpoint and region are those of config.s3, and its credentials come from env, envFrom or the service account.
storage: ""

# With null, an autoscaler decides.
replicas: 2
# A new pod is ready before an old one hands its sandboxes on.
rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }

# What `thawbox serve --config` takes.
config:
  # Sandboxes move between nodes.
  cpu_baseline: x86-64-v3

keys:
  # A Secret with the operator's key under `api-key`, and the cluster's under `cluster-key`. By default, the chart makes one.
  secret: ""
  # A Secret with the file of the tenants' keys under `keys`.
  tenantsSecret: ""

# A device plugin's resources for /dev/kvm and /dev/userfaultfd, such as {squat.ai/kvm: 1}.
# With any, the pod is not privileged.
devices: {}
# That of a pod which is not privileged. The default forbids user namespaces, and so one layer of the jail.
seccompProfile: { type: RuntimeDefault }

# The volume for the disks of a pod's sandboxes, and its copies of what is in S3. By default, it is an emptyDir.
# Each pod needs its own, such as {ephemeral: {volumeClaimTemplate: ...}}.
homeVolume: {}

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

# How long a pod has to upload its running sandboxes. It ends as soon as it has.
terminationGracePeriodSeconds: 600

# As in a container or a pod.
env: []
envFrom: []
resources: {}
nodeSelector: {}
tolerations: []
affinity: {}
