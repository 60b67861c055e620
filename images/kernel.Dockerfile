# A recipe's image, for `cellblock image import` or as the base of your own. From the top of the checkout:
#   docker build --file images/kernel.Dockerfile --build-arg RECIPE=slim --tag cellblock-kernel .
# With `--target pod`, it is for the kubernetes backend.
# The base must be Debian 13, whose Python the packages are pinned for.
ARG BASE=debian:trixie-slim
FROM ${BASE} AS kernel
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

# Nothing can change a pod's image, so it needs the user, links and mount points that an import would add.
FROM kernel AS pod
RUN echo 'user:x:1000:1000::/home/user:/bin/bash' >>/etc/passwd && echo 'user:x:1000:' >>/etc/group \
    && mkdir /workspace /opt/cellblock && mkdir --mode=1777 /var/probe && rm -rf /var/tmp \
    && ln -s /workspace /home/user && ln -s /workspace /mnt/data && ln -s /tmp /var/tmp

FROM kernel
