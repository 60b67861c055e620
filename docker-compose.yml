# docker compose up                     the server, on 127.0.0.1:8888
# docker compose --profile lab up       and JupyterLab, on 127.0.0.1:8890
# docker compose up cellblock-docker    instead, a server on the docker backend, on 127.0.0.1:8889
# docker compose exec cellblock cat /data/operator-token
#
# Either server is as good as root on this host. See docs/deployment.md.
name: cellblock

x-build: &build
  context: .
  args:
    BASE: ${CELLBLOCK_BASE_IMAGE:-debian:trixie-slim}

x-server: &server
  build:
    <<: *build
    dockerfile: images/server.Dockerfile
  # The settings of docs/reference/settings.md go here too.
  environment:
    CELLBLOCK_OPERATOR_TOKEN: ${CELLBLOCK_OPERATOR_TOKEN:-}
  healthcheck:
    test: [CMD, server-entry, --check]
    interval: 10s
    timeout: 10s
    # The first start builds or imports an image.
    start_period: 15m
  restart: unless-stopped
  # It saves every session before it stops.
  stop_grace_period: 10m

services:
  # It runs gVisor inside its own container, which takes namespaces, mounts and cgroups. The engine needs no change.
  cellblock:
    <<: *server
    cap_add: [SYS_ADMIN, SYS_PTRACE]
    security_opt: [seccomp=unconfined, apparmor=unconfined, label=disable, systempaths=unconfined]
    # A ceiling for checkpoints, not a reservation.
    shm_size: 32gb
    ports:
      - 127.0.0.1:${CELLBLOCK_PORT:-8888}:8888
    volumes:
      - data:/data

  # It asks the engine for containers, through its socket. The engine needs a runsc runtime. Hibernation keeps files only.
  cellblock-docker:
    <<: *server
    profiles: [docker]
    depends_on:
      kernel-image:
        condition: service_completed_successfully
    command: [sh, -ec, cellblock image import cellblock-kernel --name default && exec cellblock serve --backend docker]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    ports:
      - 127.0.0.1:${CELLBLOCK_DOCKER_PORT:-8889}:8888
    volumes:
      - docker-data:/data
      - ${CELLBLOCK_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

  # It is here only to be built.
  kernel-image:
    profiles: [docker]
    image: cellblock-kernel
    pull_policy: build
    build:
      <<: *build
      dockerfile: images/kernel.Dockerfile
    network_mode: none
    command: ["true"]

  lab:
    profiles: [lab]
    build:
      <<: *build
      dockerfile: images/lab.Dockerfile
    depends_on:
      cellblock:
        condition: service_healthy
    environment:
      CELLBLOCK_OPERATOR_TOKEN: ${CELLBLOCK_OPERATOR_TOKEN:-}
      JUPYTER_GATEWAY_URL: http://cellblock:8888
    init: true
    restart: unless-stopped
    ports:
      - 127.0.0.1:${CELLBLOCK_LAB_PORT:-8890}:8888
    volumes:
      - notebooks:/home/lab
      - data:/data:ro

volumes:
  data:
  docker-data:
  notebooks:
