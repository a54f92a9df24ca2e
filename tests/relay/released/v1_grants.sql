GRANT USAGE ON SCHEMA outbox TO my_service, outbox_relay, outbox_operator;

GRANT INSERT ON outbox.messages TO my_service;

GRANT SELECT, UPDATE (published_at), DELETE ON outbox.messages TO outbox_relay;
GRANT SELECT, INSERT, UPDATE, DELETE ON outbox.failures, outbox.replicas TO outbox_relay;
GRANT SELECT ON outbox.control, outbox.schema_migrations TO outbox_relay;

-- For people who run `failed retry`, `failed discard` and `replay`.
GRANT outbox_relay TO outbox_operator;
GRANT UPDATE (exchange, routing_key) ON outbox.messages TO outbox_operator;
GRANT UPDATE ON outbox.control TO outbox_operator;
GRANT SELECT, INSERT ON outbox.discarded TO outbox_operator;
GRANT SELECT ON outbox.unpublished TO outbox_operator;
