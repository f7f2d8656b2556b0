# For other people's code. No guest runs without hardware virtualization and every layer of the jail.
accel: kvm
jail: strict
cpus: 2
memory: 2GiB
disk: 5GiB
lease: 10m
sudo: false
# share_pages: false   # slower, but closes the side channels through shared pages
limits:
  cpu: 1.5
  memory: 2304MiB # the guest's, and room for the monitor
  tasks: 16
network:
  egress:
    allow: ["api.example.com:443"]
  max_bandwidth: 10MiB
  max_bytes: 1GiB
  max_connections: 64
# secrets:
#   - { env: MODEL_API_KEY, hosts: ["api.example.com"] }
audit:
  retention: 365d
  max_size: 256MiB
alerts:
  command_time: 5m
  egress: 50MiB
  # webhook: https://alerts.example.com/thawbox
