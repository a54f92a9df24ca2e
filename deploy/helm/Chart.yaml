apiVersion: v2
name: outbox-relay
description: Moves rows from Postgres outbox tables to RabbitMQ
version: 0.1.0
appVersion: 0.1.0
