# For an engine with no bridge: the services are on the host's loopback, at the ports that they would publish.
x-on-the-host: &on-the-host
  network_mode: host
  ports: !reset []
  restart: "no"
  build:
    network: host

services:
  cellblock:
    <<: *on-the-host
    image: cellblock-test-server
    environment:
      CELLBLOCK_HOST: 127.0.0.1
      CELLBLOCK_PORT: ${CELLBLOCK_PORT}
      # The private engine's disk is a small tmpfs, which may have no room for a volume of the default size.
      CELLBLOCK_DEFAULT_VOLUME_MB: "64"
  cellblock-docker:
    <<: *on-the-host
    environment:
      CELLBLOCK_HOST: 127.0.0.1
      CELLBLOCK_PORT: ${CELLBLOCK_DOCKER_PORT:-8889}
  kernel-image:
    build:
      network: host
  lab:
    <<: *on-the-host
    environment:
      CELLBLOCK_URL: http://127.0.0.1:${CELLBLOCK_PORT}
      JUPYTER_PORT: ${CELLBLOCK_LAB_PORT:-8890}
    command: [lab, --keep=notebooks, --copy=/home/lab, --, --no-browser, --ip=127.0.0.1]
