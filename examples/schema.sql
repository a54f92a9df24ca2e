-- The shop's table, then the billing service's. They would have a database each.
CREATE TABLE IF NOT EXISTS orders (
    id    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    cents bigint NOT NULL
);

CREATE TABLE IF NOT EXISTS invoices (
    number   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    order_id bigint NOT NULL,
    cents    bigint NOT NULL CHECK (cents > 0)
);

CREATE TABLE IF NOT EXISTS handled_messages (
    message_id text PRIMARY KEY,
    handled_at timestamptz NOT NULL DEFAULT now()
);
