# `docker compose up` runs one server on the embedded store.
# `docker compose up with-proxy` runs it with the proxy, before the engine at ENGINE_URL.
# `docker compose up prometheus` runs the `replicas` profile: two servers on Valkey, and Prometheus.
# Nothing here asks for a token, so every port is published on 127.0.0.1 only.

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *service
  build: .
  stop_grace_period: 30s # the server gives requests 25 s to finish

x-replica: &replica
  <<: *server
  profiles: [replicas]
  environment:
    ROLLSTITCH_NO_AUTH: "true"
    ROLLSTITCH_STORE: redis://valkey:6379
  depends_on:
    valkey:
      condition: service_healthy

services:
  rollstitch:
    <<: *server
    environment:
      ROLLSTITCH_NO_AUTH: "true"
    ports: ["127.0.0.1:8470:8470"]
    volumes: ["store:/data"]

  with-proxy:
    <<: *server
    profiles: [proxy]
    stop_grace_period: 55s # the proxy's 25 s come first
    environment:
      ROLLSTITCH_NO_AUTH: "true"
      ROLLSTITCH_UPSTREAM: '["${ENGINE_URL:-http://host.docker.internal:8000}"]'
      ROLLSTITCH_PROXY_HOST: 0.0.0.0
    extra_hosts: ["host.docker.internal:host-gateway"]
    ports: ["127.0.0.1:8470:8470", "127.0.0.1:8471:8471"]
    volumes: ["store:/data"]

  replica-1:
    <<: *replica
    ports: ["127.0.0.1:8471:8470"]

  replica-2:
    <<: *replica
    ports: ["127.0.0.1:8472:8470"]

  valkey:
    <<: *service
    profiles: [replicas]
    image: valkey/valkey:9
    user: valkey # without capabilities, the image's entry point cannot switch to it
    command: [valkey-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --save, ""]
    volumes: ["valkey:/data"]
    healthcheck:
      test: ["CMD-SHELL", "valkey-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 5m # it refuses commands while it loads its log

  prometheus:
    <<: *service
    profiles: [replicas]
    image: prom/prometheus:v3.5.0
    depends_on: [replica-1, replica-2]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

volumes:
  store:
  valkey:
  prometheus:
