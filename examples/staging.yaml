# Production's rules, with more to see: requests are inspected, and more output is recorded.
cpus: 2
memory: 2GiB
sudo: false
limits: # where cgroup v2 is not delegated, a start warns and goes on
  cpu: 2
  memory: 2304MiB
network:
  egress:
    allow:
      - { host: "api.example.com:443", inspect: true }
  max_bytes: 2GiB
audit:
  retention: 30d
  output: 64KiB
alerts:
  command_time: 5m
