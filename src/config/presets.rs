//! `[table]` settings for the outbox tables of well-known libraries.

#[derive(Clone, Copy)]
pub struct Preset {
    pub name: &'static str,
    /// The columns by which `init` recognises the table.
    pub recognised_by: &'static [&'static str],
    pub settings: &'static [(&'static str, &'static str)],
}

pub const PRESETS: [Preset; 5] = [
    Preset {
        name: "debezium",
        recognised_by: &["id", "aggregatetype", "aggregateid", "type", "payload"],
        settings: &[
            ("name", "public.outbox"),
            ("position", "outbox_position"),
            ("mark", "delete"),
            ("columns.message_id", "id"),
            ("columns.exchange", "'outbox.event.' || aggregatetype"),
            ("columns.routing_key", "''"),
            ("columns.ordering_key", "aggregateid"),
            ("columns.message_type", "type"),
            ("columns.headers", "jsonb_build_object('id', id)"),
            ("columns.payload", "coalesce(payload::text, '')"),
        ],
    },
    Preset {
        name: "eventuate",
        recognised_by: &["id", "destination", "headers", "payload", "published"],
        settings: &[
            ("name", "eventuate.message"),
            ("position", "outbox_position"),
            ("backfill_order", "id"),
            ("pending", "published = 0"),
            ("mark", "published = 1"),
            ("unmark", "published = 0"),
            ("columns.message_id", "id"),
            ("columns.exchange", "destination"),
            ("columns.routing_key", "coalesce(headers::json ->> 'PARTITION_ID', id)"),
            ("columns.ordering_key", "headers::json ->> 'PARTITION_ID'"),
            ("columns.headers", "jsonb_build_object('key', coalesce(headers::json ->> 'PARTITION_ID', id))"),
            ("columns.payload", "json_build_object('payload', payload::text, 'headers', headers::json)"),
            ("columns.created_at", "to_timestamp(creation_time / 1000.0)"),
        ],
    },
    Preset {
        name: "watermill",
        recognised_by: &["offset", "uuid", "payload", "metadata", "acked"],
        settings: &[
            ("position", "\"offset\""),
            ("pending", "acked = false"),
            ("mark", "acked = true"),
            ("unmark", "acked = false"),
            ("columns.message_id", "uuid"),
            ("columns.routing_key", "''"),
            (
                "columns.headers",
                "coalesce(nullif(metadata::jsonb, 'null'), '{}') || jsonb_build_object('_watermill_message_uuid', uuid)",
            ),
            ("columns.payload", "payload"),
            ("columns.created_at", "created_at"),
        ],
    },
    Preset {
        name: "cap",
        recognised_by: &["Id", "Name", "Content", "Added", "StatusName"],
        settings: &[
            ("name", "cap.published"),
            // CAP's own ids come from each producer's clock, so they do not increase across producers.
            ("position", "outbox_position"),
            ("backfill_order", "\"Id\""),
            ("pending", "\"StatusName\" IN ('Scheduled', 'Failed')"),
            ("mark", "\"StatusName\" = 'Succeeded', \"ExpiresAt\" = localtimestamp + interval '1 day'"),
            ("unmark", "\"StatusName\" = 'Scheduled', \"ExpiresAt\" = NULL"),
            ("columns.message_id", "\"Id\""),
            ("columns.exchange", "'cap.default.router'"),
            ("columns.routing_key", "\"Name\""),
            ("columns.headers", "\"Content\"::json -> 'Headers'"),
            ("columns.payload", "coalesce(nullif((\"Content\"::json -> 'Value')::text, 'null'), '')"),
        ],
    },
    Preset {
        name: "dotnet",
        recognised_by: &["id", "type", "content", "occurred_on_utc", "processed_on_utc"],
        settings: &[
            ("name", "public.outbox_messages"),
            ("position", "outbox_position"),
            ("pending", "processed_on_utc IS NULL"),
            ("mark", "processed_on_utc = now()"),
            ("unmark", "processed_on_utc = NULL"),
            ("columns.message_id", "id"),
            ("columns.routing_key", "type"),
            ("columns.message_type", "type"),
            ("columns.payload", "content"),
            ("columns.created_at", "occurred_on_utc"),
            ("columns.published_at", "processed_on_utc"),
        ],
    },
];
