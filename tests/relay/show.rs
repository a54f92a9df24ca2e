//! `show`, and the indexes that speed it up.

use serde_json::{Value, json};

use crate::{
    commands::troubled,
    support::{World, eventually},
};

async fn shown(world: &World, choice: &str) -> Vec<Value> {
    world.run(&format!("show --json {choice}")).await.succeeded().json()["rows"].as_array().unwrap().clone()
}

async fn says(world: &World, id: i64, state: &str, words: &str) -> bool {
    let row = &shown(world, &id.to_string()).await[0];
    row["state"] == state && row["why"].as_str().unwrap_or_default().contains(words)
}

#[tokio::test]
async fn any_row_is_found_and_says_why_it_waits() {
    let mut world = troubled().await;
    world.limited_queue("full", 0, "full").await;
    world.insert("full", "c", 8).await;
    world.insert("ok", "c", 9).await;
    for (id, state, words) in [
        (1, "published", ""),
        (2, "retrying", "NO_ROUTE; bind a queue"),
        (4, "held", "behind row 2 of its key, which is retrying: returned"),
        (5, "dead", "priority: 300"),
        (6, "scheduled", "not due until"),
        (8, "pending", "no relay is running"),
    ] {
        assert!(says(&world, id, state, words).await, "{:?}", shown(&world, &id.to_string()).await);
    }
    world.run("pause --exchange events --reason drill").await.succeeded();
    assert!(says(&world, 8, "pending", "drill").await);
    world.run("resume").await.succeeded();
    let _relay = world.set("relay.poll_interval", "1s").relay();
    eventually("the queue is named", async || says(&world, 9, "held", r#""full" is shut (nacked)"#).await).await;

    let first = &shown(&world, "1").await[0];
    assert!(first["published_at"].is_string() && first.get("row").is_none());
    assert_eq!(shown(&world, &format!("--message-id {}", first["message_id"].as_str().unwrap())).await[0], *first);
    assert_eq!(Vec::from_iter(shown(&world, "--key a --limit 2").await.iter().map(|row| row["id"].clone())), [3, 4]);
    let listed = world.run("show --key-prefix b").await.succeeded().stdout;
    assert!(listed.contains(r"b\u{1b}[2J") && !listed.contains('\x1b'), "{listed}");
    assert!(!world.run("show --key a").await.succeeded().stdout.contains(":2222"));
    assert!(world.run("show --key a --payload").await.succeeded().stdout.contains(":2222"));
    world.run("show --key nobody").await.failed_with(1, "kept for 7days");
    world.run("show").await.failed_with(2, "--key");

    world.sql(r#"UPDATE outbox.messages SET payload = '"\u0000 \\u0000 \ud800"' WHERE id = 5"#).await;
    world.run("failed discard 5 --yes").await.succeeded();
    assert!(says(&world, 5, "discarded", "discarded by postgres").await);
}

#[tokio::test]
async fn a_large_table_is_searched_from_its_end_unless_it_has_the_index() {
    let world = World::new().await;
    world.insert_many(1, 2, 2).await;
    world.sql("UPDATE outbox.messages SET published_at = now(); SELECT setval('outbox.messages_id_seq', 10)").await;
    world.insert_many(3, 3, 2).await;
    world.sql("SELECT setval('outbox.messages_id_seq', 1000000)").await;
    world.insert_many(5, 5, 2).await;
    let found = async |choice: &str| {
        let report = world.run(&format!("show --json {choice}")).await.succeeded().json();
        (report["rows"].as_array().unwrap().len(), report["searched_all"] == json!(true))
    };
    assert_eq!(
        [found("--key 1").await, found("--key 1 --older").await, found("--key 0").await],
        [(2, false), (3, true), (1, true)]
    );
    world.run("migrate --index key message-id").await.succeeded();
    assert_eq!(found("--key 1").await, (3, true));
    world.run("migrate --drop-index key").await.succeeded();
    let indexes = "SELECT indexname FROM pg_indexes WHERE indexname LIKE 'messages_by%'";
    assert_eq!(world.texts(indexes).await, ["messages_by_message_id"]);
}

#[tokio::test]
async fn an_adopted_tables_history_is_found_beside_a_row_whose_key_raises_an_error() {
    let mut world = World::new().await;
    world.sql("CREATE TABLE events (id text, topic text, aggregate text, body json, sent_at timestamptz)").await;
    world.sql("INSERT INTO events VALUES ('old', 'ok', '7', '1', now()), ('bad', 'ok', 'x', '2', NULL), ('new', 'ok', '7', '3', NULL)").await;
    world.set("table.columns.ordering_key", "aggregate::int").adopt_events("sent_at = now()").await;
    let rows = shown(&world, "--key 7").await;
    assert_eq!(
        (&rows[0]["id"], &rows[0]["state"], &rows[1]["state"]),
        (&Value::Null, &json!("published"), &json!("pending"))
    );
    assert_eq!(shown(&world, "--message-id bad").await[0]["routing_key"], "ok");
    world.run("migrate --index key").await.failed_with(1, "to be indexed safely");
    world.run("migrate --index position message-id").await.succeeded();
    assert_eq!(shown(&world, "--message-id new").await.len(), 1);
}
