# OMNIMASK_API_KEY=... docker compose -f docker/compose.yaml up --detach
name: omnimask

services:
  omnimask:
    image: omnimask
    pull_policy: build  # never pull an image of the same name from a registry
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      OMNIMASK_API_KEY: ${OMNIMASK_API_KEY:?Set OMNIMASK_API_KEY to the key that clients must send.}
      # These pass through if they are set.
      OMNIMASK_MODEL:
      OMNIMASK_PROFILE:
      OMNIMASK_MODALITIES:
      HF_TOKEN:
    ports:
      # Docker's published ports bypass the host's firewall, so other machines are let in only by choice.
      - ${OMNIMASK_PUBLISH:-127.0.0.1:8000}:8000
    volumes:
      - cache:/cache  # models and compiled kernels
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    restart: unless-stopped
    stop_grace_period: 35s  # OMNIMASK_GRACE_SECONDS, and ten more
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local  # rotates log files

volumes:
  cache:
