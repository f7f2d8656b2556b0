# For your own machine: an agent can install packages, and little gets in its way.
memory: 4GiB
lease: 8h
on_expiry: pause
network:
  egress:
    allow: "*" # the public internet; private and metadata addresses stay closed
audit:
  retention: 7d
alerts:
  cpu: none
  command_time: none
