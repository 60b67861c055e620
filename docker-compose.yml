# docker compose up                     the server, on 127.0.0.1:8888
# docker compose --profile lab up       and JupyterLab, on 127.0.0.1:8890
# docker compose up cellblock-docker    instead, a server on the docker backend, on 127.0.0.1:8889
# docker compose up node-1 node-2       instead, a cluster with PostgreSQL and S3, on 127.0.0.1:8891 and 8892
# docker compose exec cellblock cat /data/operator-token
# docker compose exec lab cat .lab-token
# docker compose exec node-1 cat /secrets/operator-token
#
# Each server is as good as root on this host. See docs/deployment.md.
name: cellblock

x-build: &build
  context: .
  args:
    BASE: ${CELLBLOCK_BASE_IMAGE:-debian:trixie-slim}

x-server: &server
  build: &server-build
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

# It runs gVisor inside its own container, which takes namespaces, mounts and cgroups. The engine needs no change.
x-runsc-server: &runsc-server
  <<: *server
  cap_add: [SYS_ADMIN, SYS_PTRACE]
  security_opt: [seccomp=unconfined, apparmor=unconfined, label=disable, systempaths=unconfined]
  # A ceiling for checkpoints, not a reservation.
  shm_size: 32gb

x-node: &node
  <<: *runsc-server
  profiles: [cluster]
  depends_on:
    postgres:
      condition: service_healthy
    s3:
      condition: service_healthy
  command: [sh, -ec, AWS_SECRET_ACCESS_KEY=$$(cat /passwords/s3) exec cellblock serve]
  networks: [default, stores]

# Settings for both nodes go here.
x-node-environment: &node-environment
  CELLBLOCK_OPERATOR_TOKEN: ${CELLBLOCK_OPERATOR_TOKEN:-}
  CELLBLOCK_CONFIG: /secrets/cellblock.toml
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ALLOW_HTTP: "true"
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: cellblock

x-store: &store
  profiles: [cluster]
  depends_on:
    cluster-secrets:
      condition: service_completed_successfully
  networks: [stores]
  restart: unless-stopped

services:
  cellblock:
    <<: *runsc-server
    # Loop devices, which cap the size of volumes.
    device_cgroup_rules: ["b 7:* rwm", "c 10:237 rwm"]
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

  # Its files and kernels are those of the session `lab`, whose volume `notebooks` outlasts it.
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
      CELLBLOCK_URL: http://cellblock:8888
      JUPYTER_TOKEN: ${CELLBLOCK_LAB_TOKEN:-}
    healthcheck:
      test: [CMD, lab-entry, --check]
      interval: 10s
      start_period: 2m
    restart: unless-stopped
    ports:
      - 127.0.0.1:${CELLBLOCK_LAB_PORT:-8890}:8888
    volumes:
      - notebooks:/home/lab
      - data:/data:ro

  node-1:
    <<: *node
    environment:
      <<: *node-environment
      CELLBLOCK_NODE_NAME: node-1
      CELLBLOCK_NODE_URL: http://node-1:8888
    ports:
      - 127.0.0.1:${CELLBLOCK_NODE_1_PORT:-8891}:8888
    volumes: [node-1-cache:/data, cluster-secrets:/secrets:ro, cluster-passwords:/passwords:ro]

  node-2:
    <<: *node
    environment:
      <<: *node-environment
      CELLBLOCK_NODE_NAME: node-2
      CELLBLOCK_NODE_URL: http://node-2:8888
    ports:
      - 127.0.0.1:${CELLBLOCK_NODE_2_PORT:-8892}:8888
    volumes: [node-2-cache:/data, cluster-secrets:/secrets:ro, cluster-passwords:/passwords:ro]

  cluster-secrets:
    profiles: [cluster]
    build: *server-build
    entrypoint: [sh, /opt/source/images/cluster-secrets]
    network_mode: none
    volumes: [cluster-secrets:/secrets, cluster-passwords:/passwords]

  postgres:
    <<: *store
    image: ${CELLBLOCK_POSTGRES_IMAGE:-postgres:17}
    environment:
      POSTGRES_USER: cellblock
      POSTGRES_PASSWORD_FILE: /passwords/postgres
    healthcheck:
      # Over TCP, as a first start runs a temporary server on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=cellblock]
      interval: 3s
      start_period: 2m
    volumes: [postgres:/var/lib/postgresql/data, cluster-passwords:/passwords:ro]

  s3:
    <<: *store
    image: ${CELLBLOCK_S3_IMAGE:-chrislusf/seaweedfs:4.18}
    environment:
      AWS_ACCESS_KEY_ID: cellblock
    entrypoint:
      - sh
      - -ec
      - >-
        AWS_SECRET_ACCESS_KEY=$$(cat /passwords/s3) exec weed server -dir=/data -ip=127.0.0.1
        -master.volumeSizeLimitMB=256 -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    healthcheck:
      # It makes the bucket too, if that is missing.
      test:
        - CMD-SHELL
        - >-
          wget -q -O /dev/null http://127.0.0.1:8333/healthz
          && { wget -q -O /dev/null http://127.0.0.1:8888/buckets/cellblock/
          || { echo s3.bucket.create -name cellblock | weed shell -master=127.0.0.1:9333; false; }; }
      interval: 3s
      start_period: 2m
    volumes: [s3:/data, cluster-passwords:/passwords:ro]

networks:
  stores:
    internal: true

volumes:
  data:
  docker-data:
  notebooks:
  node-1-cache:
  node-2-cache:
  cluster-secrets:
  cluster-passwords:
  postgres:
  s3:
