image: node:22-slim
memory: 4GiB
volumes:
  - { source: ./agent, target: /agent, read_only: true }
