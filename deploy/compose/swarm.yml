# A devnet, a validator and three miners, on CPUs. Needs no account.
#   docker compose -f swarm.yml up --build
# The validator's dashboard is at http://127.0.0.1:7576.
name: swarm-local

x-node: &node
  image: swarm-node:cpu
  pull_policy: never
  environment:
    SWARM_DEVNET: http://devnet:7570
    SWARM_THREADS: "1"
  stop_grace_period: 20s
  user: "1000:1000"
  cap_drop: [ALL]

services:
  devnet:
    <<: *node
    # The only service that builds: several that build one tag at once fail.
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args: {FLAVOUR: cpu}
    command: [devnet, --bind, "0.0.0.0:7570"]
    healthcheck:
      disable: true

  validator:
    <<: *node
    command: [run, --role, validator, --http-host, 0.0.0.0]
    ports: ["127.0.0.1:7576:7576"]
    depends_on: [devnet]

  miner:
    <<: *node
    command: [run, --role, miner]
    depends_on: [devnet]
    deploy:
      replicas: 3
