# The server, with Debian's runsc and the tools that build and pull images and make volumes.
# From the top of the checkout:
#   docker build --file images/server.Dockerfile --tag cellblock .
ARG BASE=debian:trixie-slim
FROM ${BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv

RUN apt-get update && apt-get install --yes --no-install-recommends e2fsprogs mmdebstrap mount runsc skopeo tini \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/source/
RUN cd /opt/source && python3 -m venv /opt/server \
    && /opt/server/bin/pip install --no-cache-dir --constraint constraints.txt uv \
    && /opt/server/bin/uv pip install --no-cache --python /opt/server/bin/python \
        --constraint constraints.txt --requirement pyproject.toml --extra aws --extra cluster \
        --extra oidc --extra postgres --extra vega --extra xterm
COPY interpreter /opt/source/interpreter
COPY kernels /opt/source/kernels
COPY images /opt/source/images
# Django and Bokeh are there only for the console's JavaScript, and are never imported.
RUN /opt/server/bin/uv pip install --no-cache --python /opt/server/bin/python --no-deps /opt/source \
    && /opt/server/bin/python -m compileall -q -j 0 -x '/(django|bokeh|tests)/' /opt/server/lib \
    && install -m 755 /opt/source/images/server-entry /usr/local/bin/ && install -d -m 700 /data

ENV PATH=/opt/server/bin:${PATH} CELLBLOCK_HOST=0.0.0.0 CELLBLOCK_DATA_DIR=/data
VOLUME /data
EXPOSE 8888
ENTRYPOINT ["server-entry"]
CMD ["cellblock", "serve"]
