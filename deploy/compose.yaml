# A stack to try things on: docker compose -f deploy/compose.yaml up --build
# The passwords are samples, so every port is on loopback.
name: outbox-relay

x-relay: &relay
  build: ..
  environment:
    DATABASE_URL: postgres://shop:shop@postgres/shop
    AMQP_URL: amqp://shop:shop@rabbitmq
  read_only: true
  cap_drop: [ALL]

services:
  postgres:
    image: postgres:18
    environment: { POSTGRES_USER: shop, POSTGRES_PASSWORD: shop }
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, shop]
      interval: 2s
      retries: 30

  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq
    environment: { RABBITMQ_DEFAULT_USER: shop, RABBITMQ_DEFAULT_PASS: shop }
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]

  migrate:
    <<: *relay
    command: [migrate]
    healthcheck: { disable: true }
    depends_on:
      postgres: { condition: service_healthy }

  relay:
    <<: *relay
    restart: unless-stopped
    stop_grace_period: 15s
    ports: ["127.0.0.1:9464:9464"]
    depends_on:
      migrate: { condition: service_completed_successfully }

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment: { GF_AUTH_ANONYMOUS_ENABLED: "true" }
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/outbox.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/outbox.json:ro
    ports: ["127.0.0.1:3000:3000"]
