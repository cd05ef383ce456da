# A miner in a private run. Write SWARM_JOIN=INVITATION in .env beside this file, and run
#   docker compose -f guest.yml up -d
# The volume holds the key that the invitation admits.
name: swarm-guest

services:
  miner:
    image: ${IMAGE:-swarm-node:${FLAVOUR:-cuda}}
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args:
        FLAVOUR: ${FLAVOUR:-cuda}
    environment:
      SWARM_JOIN: ${SWARM_JOIN:?give the invitation in .env}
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

volumes:
  state:
