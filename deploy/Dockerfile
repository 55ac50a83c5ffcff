# From the repository's root: docker build --file deploy/Dockerfile --tag responses-gateway:0.1.0 .
FROM python:3.15.2-slim-trixie AS base

FROM base AS build
WORKDIR /src
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY proxy proxy
RUN python -m venv --without-pip /opt/gateway \
    && python -m pip --python /opt/gateway/bin/python install --no-cache-dir --constraint constraints.txt '.[all]'

FROM base
COPY --from=build /opt/gateway /opt/gateway
COPY deploy/with-metrics-key /opt/gateway/bin/with-metrics-key
# /data holds the SQLite store of a container that is given no RG_STORE, and /run/metrics the key that Compose shares.
RUN install --directory --owner 10001 --group 10001 /data /run/metrics
ENV PATH=/opt/gateway/bin:$PATH \
    XDG_DATA_HOME=/data \
    RG_HOST=0.0.0.0 \
    RG_PORT=8088
USER 10001:10001
EXPOSE 8088
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['RG_PORT'])); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["responses-gateway"]
