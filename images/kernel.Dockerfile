# A recipe's image, for `cellblock image import` or as the base of your own. From the top of the checkout:
#   docker build --file images/kernel.Dockerfile --build-arg RECIPE=slim --tag cellblock-kernel .
# The base must be Debian 13, whose Python the packages are pinned for.
ARG BASE=debian:trixie-slim
FROM ${BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv

ARG RECIPE=default
COPY constraints.txt /opt/build/
COPY interpreter/__init__.py interpreter/errors.py /opt/build/interpreter/
COPY interpreter/sandbox /opt/build/interpreter/sandbox
COPY images /opt/build/interpreter/images
RUN cd /opt/build && apt-get update \
    && python3 -m venv tools && tools/bin/pip install --no-cache-dir --constraint constraints.txt uv \
    && UV_NO_CACHE=1 tools/bin/python -m interpreter.sandbox.images.in_place "${RECIPE}" \
    && rm -rf /opt/build /var/lib/apt/lists/*
