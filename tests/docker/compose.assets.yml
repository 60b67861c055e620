# The image that the other tests have built, where a first start would take minutes to build another.
services:
  cellblock:
    environment:
      CELLBLOCK_ASSETS_DIR: ${ASSETS}
      CELLBLOCK_POOL_SIZE: 0
      CELLBLOCK_USE_TEMPLATES: "false"
    volumes:
      - ${ASSETS}:${ASSETS}
