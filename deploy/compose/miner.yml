# Copy env.example to .env beside this file, fill it in, and run
#   docker compose -f miner.yml run --rm --service-ports miner doctor
#   docker compose -f miner.yml up -d
name: swarm-miner

services:
  miner:
    image: ${IMAGE:-swarm-node:${FLAVOUR:-cuda}}
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args:
        FLAVOUR: ${FLAVOUR:-cuda}
    env_file: .env
    environment:
      SWARM_ROLE: miner
      SWARM_REPO: ${SWARM_REPO:?name the run's Hub repo in .env}
      SWARM_PORT: ${SWARM_PORT:-7575}
    secrets: [hotkey]
    ports: ["${SWARM_PORT:-7575}:${SWARM_PORT:-7575}"]
    volumes: ["state:/state"]
    restart: unless-stopped
    stop_grace_period: 5m
    user: "1000:1000"
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

secrets:
  hotkey:
    file: ${HOTKEY_FILE:?give the path of the hotkey's file in .env}

volumes:
  state:
