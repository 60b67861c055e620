# JupyterLab for docker-compose.yml. It has no kernels of its own.
ARG BASE=debian:trixie-slim
FROM ${BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv

COPY constraints.txt /opt/lab/
RUN python3 -m venv /opt/lab \
    && /opt/lab/bin/pip install --no-cache-dir --constraint /opt/lab/constraints.txt jupyterlab jupyterlab-widgets \
    && install -d -o 1000 -g 1000 /home/lab
COPY --chown=1000:1000 notebooks /home/lab/examples
COPY images/lab-entry /usr/local/bin/

ENV PATH=/opt/lab/bin:${PATH} HOME=/home/lab USER=lab
WORKDIR /home/lab
EXPOSE 8888
ENTRYPOINT ["sh", "/usr/local/bin/lab-entry"]
CMD ["--ip=0.0.0.0"]
