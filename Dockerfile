FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY app app
RUN python -m venv /opt/rollstitch && /opt/rollstitch/bin/pip install --no-cache-dir -c constraints.txt '.[evidence,redis,tokenizer]'

FROM python:3.11-slim
RUN useradd --uid 10001 --no-create-home rollstitch && install -d -o rollstitch -g rollstitch /data
COPY --from=build /opt/rollstitch /opt/rollstitch
# The server listens on every interface of the container, so it starts only with tokens or ROLLSTITCH_NO_AUTH.
ENV PATH=/opt/rollstitch/bin:$PATH \
    ROLLSTITCH_HOST=0.0.0.0 \
    ROLLSTITCH_PORT=8470 \
    ROLLSTITCH_STORE=/data
USER 10001
VOLUME /data
# With ROLLSTITCH_UPSTREAM, the proxy is on 8471. It stays on loopback until ROLLSTITCH_PROXY_HOST says otherwise.
EXPOSE 8470 8471
# http.client, because urllib would send the check through a proxy named in the environment.
# A link named rollstitch sets ROLLSTITCH_PORT to a URL, which the server ignores.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python", "-c", "import http.client, os; port = os.environ.get('ROLLSTITCH_PORT', ''); server = http.client.HTTPConnection('127.0.0.1', int(port) if port.isdecimal() else 8470); server.request('GET', '/readyz'); raise SystemExit(server.getresponse().status != 200)"]
ENTRYPOINT ["rollstitch"]
CMD ["serve"]
