# The server image that the tests have built, and the default image too, which a first start would take minutes to build.
x-node: &node
  image: cellblock-test-server
  environment:
    CELLBLOCK_ASSETS_DIR: ${ASSETS}
    CELLBLOCK_POOL_SIZE: 0
  volumes:
    - ${ASSETS}:${ASSETS}

services:
  node-1: *node
  node-2: *node
  cluster-secrets:
    image: cellblock-test-server
