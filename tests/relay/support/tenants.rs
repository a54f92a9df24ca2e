//! Many outboxes in a world's database, in the schemas `outbox_N`.

use super::{World, eventually};

impl World {
    /// Like `new`, with the pattern `outbox_*` and this many schemas for it.
    pub async fn with_tenants(count: usize) -> Self {
        let mut world = Self::new().await;
        world.add_tenants(0..count).await;
        world.set("database.schema", "outbox_*");
        world
    }

    pub async fn add_tenants(&self, numbers: std::ops::Range<usize>) {
        let mut command = self.prepare(env!("CARGO_BIN_EXE_outbox-relay"), &["migrate", "--print"]);
        let script =
            String::from_utf8(command.env("OUTBOX__DATABASE__SCHEMA", "outbox_X").output().unwrap().stdout).unwrap();
        for number in numbers {
            self.sql(&script.replace("outbox_X", &format!("outbox_{number}"))).await;
            if number % 100 == 99 {
                self.reconnect_database().await;
            }
        }
    }

    /// Like `insert_many`, with this SQL over `n` as the routing key.
    pub async fn insert_in(&self, tenant: usize, routing_key: &str, first: i64, last: i64, keys: i64) {
        self.sql(&format!(
            "INSERT INTO outbox_{tenant}.messages (exchange, routing_key, ordering_key, payload)
             SELECT 'events', {routing_key}, n % nullif({keys}, 0), to_json(n) FROM generate_series({first}, {last}) n"
        ))
        .await;
    }

    pub async fn unpublished_in(&self, tenants: impl IntoIterator<Item = usize>) -> i64 {
        let count = |tenant| format!("(SELECT count(*) FROM outbox_{tenant}.messages WHERE published_at IS NULL)");
        self.number(&format!("SELECT {}", tenants.into_iter().map(count).collect::<Vec<_>>().join(" + "))).await
    }

    pub async fn is_drained(&self, tenants: impl IntoIterator<Item = usize> + Clone) -> std::time::Duration {
        eventually("the tenants' rows are published", async || self.unpublished_in(tenants.clone()).await == 0).await
    }

    pub async fn relay_connections(&self) -> i64 {
        self.number("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'outbox-relay'").await
    }
}
