//! Rows that the broker has and the table will not have marked.

use crate::support::{World, assert_first_deliveries_in_order};

const UNMARKED: &str = "SELECT count(*) FROM outbox.unpublished WHERE reason = 'unmarked'";

#[tokio::test]
async fn refused_marks_on_one_key_in_fifty_stop_no_other_and_survive_a_kill() {
    let mut world = World::new().await;
    world.insert_many(1, 20_000, 50).await;
    world.sql("ALTER TABLE outbox.messages ADD CONSTRAINT picky CHECK (ordering_key <> '7') NOT VALID").await;
    let mut relay = world.set("relay.max_unconfirmed", 64).retry_quickly().relay();
    world.unpublished_becomes(400).await;
    world.number_becomes(UNMARKED, 400).await;
    assert!(world.command(&["failed", "list"]).await.stdout.contains("unmarked"));
    relay.kill();

    let _relay = world.relay().active().await;
    world.sql("ALTER TABLE outbox.messages DROP CONSTRAINT picky").await;
    world.unpublished_becomes(0).await;
    let received = world.received().await;
    assert_eq!(received.len(), 20_000);
    assert_first_deliveries_in_order(&received, 20_000, 50);
}

#[tokio::test]
async fn a_mark_that_raises_any_error_or_has_no_effect_is_its_rows_alone() {
    let mut world = World::new().await;
    world
        .sql(
            "CREATE FUNCTION trouble() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 CASE NEW.id
                     WHEN 10 THEN RAISE insufficient_privilege;
                     WHEN 20 THEN RAISE disk_full;
                     WHEN 30 THEN RAISE serialization_failure;
                     WHEN 40 THEN PERFORM FROM absent;
                     WHEN 50 THEN ASSERT false;
                     WHEN 60 THEN RAISE internal_error;
                     WHEN 70 THEN RETURN NULL;
                     WHEN 80 THEN RETURN OLD;
                     ELSE
                 END CASE;
                 RETURN NEW;
             END $$;
             CREATE TRIGGER trouble BEFORE UPDATE ON outbox.messages FOR EACH ROW EXECUTE FUNCTION trouble();
             CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'at commit'; END $$;
             CREATE CONSTRAINT TRIGGER late AFTER UPDATE ON outbox.messages DEFERRABLE INITIALLY DEFERRED
                 FOR EACH ROW WHEN (NEW.id = 90) EXECUTE FUNCTION late()",
        )
        .await;
    world.insert_many(1, 3000, 100).await;
    let relay = world.set("relay.max_unconfirmed", 64).retry_quickly().relay();
    world.unpublished_becomes(9).await;
    relay.metric_reaches("outbox_publish_failures_total{reason=\"unmarked\"}", 40.0).await;

    world.sql("DROP TRIGGER trouble ON outbox.messages; DROP TRIGGER late ON outbox.messages").await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await.len(), 3000);
}
