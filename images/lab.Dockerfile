# `cellblock lab` for docker-compose.yml. Its files and kernels are a session's.
ARG BASE=debian:trixie-slim
FROM ${BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv

COPY pyproject.toml constraints.txt README.md LICENSE /opt/source/
RUN cd /opt/source && python3 -m venv /opt/lab \
    && /opt/lab/bin/pip install --no-cache-dir --constraint constraints.txt uv \
    && /opt/lab/bin/uv pip install --no-cache --python /opt/lab/bin/python \
        --constraint constraints.txt --requirement pyproject.toml --extra lab
COPY interpreter /opt/source/interpreter
COPY kernels /opt/source/kernels
COPY images /opt/source/images
RUN /opt/lab/bin/uv pip install --no-cache --python /opt/lab/bin/python --no-deps /opt/source \
    && /opt/lab/bin/python -m compileall -q -j 0 -x '/(django|bokeh|plotly|tests)/' /opt/lab/lib \
    && install -m 755 /opt/source/images/lab-entry /usr/local/bin/ && install -d -o 1000 -g 1000 /home/lab
COPY --chown=1000:1000 notebooks /home/lab/examples

ENV PATH=/opt/lab/bin:${PATH} HOME=/home/lab USER=lab JUPYTER_PORT=8888
WORKDIR /home/lab
EXPOSE 8888
ENTRYPOINT ["lab-entry"]
CMD ["lab", "--keep=notebooks", "--copy=/home/lab", "--", "--no-browser", "--ip=0.0.0.0"]
