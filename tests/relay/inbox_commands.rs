//! The commands, with `--inbox`.

use crate::support::World;

/// Row 1 is processed. Row 2 is dead and holds row 3. Row 4 is dead, in another queue.
async fn with_a_dead_row() -> World {
    let world = World::new().await;
    world
        .sql(
            "INSERT INTO outbox.inbox_queues (queue, max_attempts, initial_backoff, max_backoff) VALUES ('q', 1, '1s', '1s'), ('other', 1, '1s', '1s');
             INSERT INTO outbox.inbox (queue, message_id, ordering_key, payload)
             VALUES ('q', 'm1', 'a', '1'), ('q', 'm2', 'a', '\"secret\"'), ('q', 'm3', 'a', '3'), ('other', 'm4', 'a', '4')",
        )
        .await;
    world.sql("SELECT outbox.inbox_done(id) FROM outbox.inbox_claim('q')").await;
    world.sql("SELECT outbox.inbox_fail(id, 'no such customer') FROM unnest('{q,other}'::text[]) name, outbox.inbox_claim(name)").await;
    world
}

async fn claimed(world: &World) -> Vec<String> {
    world.texts("SELECT id FROM outbox.inbox_claim('q', 9)").await
}

#[tokio::test]
async fn status_doctor_and_show_say_what_holds_a_row() {
    let world = with_a_dead_row().await;
    let queue = &world.status().await["inbox"][1];
    assert_eq!([&queue["pending"], &queue["held"], &queue["dead"]], [0, 1, 1]);
    assert!(world.run("status --inbox=q").await.succeeded().stdout.contains("failed list --inbox"));
    let doctor = world.run("doctor --inbox").await;
    assert!(doctor.code == Some(1) && doctor.stdout.contains("\"q\" has 0 retrying and 1 dead"), "{}", doctor.stdout);

    let shown = world.run("show --inbox=q --key a --json").await.succeeded();
    let rows = &shown.json()["rows"];
    assert_eq!([&rows[0]["state"], &rows[1]["state"], &rows[2]["state"]], ["processed", "dead", "held"]);
    assert!(
        rows[2]["why"].as_str().unwrap().contains("behind row 2 of its key, which is dead: no such customer")
            && rows[3].is_null()
    );
    assert!(
        !shown.stdout.contains("secret")
            && world.run("failed show --inbox 2 --payload").await.stdout.contains("secret")
    );
    assert_eq!(world.run("failed list --inbox --reason failed --json").await.json().as_array().unwrap().len(), 2);
    assert_eq!(world.run("failed list --json").await.json().as_array().unwrap().len(), 0);
}

#[tokio::test]
async fn a_retry_gives_the_row_back_and_a_discard_lets_its_key_go_on() {
    let mut world = with_a_dead_row().await;
    let [_, _, operator] = world.roles("SELECT").await;
    world.run(&format!("migrate --grants operator={}_outbox_operator", world.name)).await.succeeded();
    world.set("DATABASE_URL", operator);
    assert!(claimed(&world).await.is_empty());
    assert_eq!(world.run("failed retry --inbox=q --all --json").await.succeeded().json()["retried"], 1);
    assert_eq!(claimed(&world).await, ["2"]);
    world.run("failed discard --inbox 2 --yes").await.succeeded();
    assert_eq!(claimed(&world).await, ["3"]);
    assert_eq!(world.run("show --inbox 2 --json").await.json()["rows"][0]["state"], "discarded");
}

#[tokio::test]
async fn cancel_and_erase_take_only_the_inboxs_chosen_rows() {
    let world = with_a_dead_row().await;
    world.insert("ok", "a", 1).await;
    assert_eq!(world.run("cancel --inbox 1 2 --yes --json").await.succeeded().json()["cancelled"], 1);
    assert_eq!(claimed(&world).await, ["3"]);
    assert_eq!(world.run("erase --inbox=q --key a --yes --json").await.succeeded().json()["erased"], 2);
    assert_eq!((world.texts("SELECT id FROM outbox.inbox").await, world.unpublished().await), (vec!["4".into()], 1));
    world.run("replay --inbox --key a").await.failed_with(2, "does not take --inbox");
}

#[tokio::test]
async fn a_paused_intake_leaves_the_messages_in_the_queue() {
    let mut world = World::new().await;
    let relay = world.set("inbox.queues", "inbox").relay();
    relay.metric_becomes("outbox_inbox_taking{queue=\"inbox\"}", 1.0).await;
    world.run("pause --inbox --reason migration").await.succeeded();
    world.insert_many(1, 20, 2).await;
    world.unpublished_becomes(0).await;
    assert_eq!((world.depth("inbox").await, world.number("SELECT count(*) FROM outbox.inbox").await), (20, 0));
    assert!(world.run("status").await.stdout.contains(": migration"));
    crate::support::eventually("the page says so", async || {
        relay.get("/status.json").await.1.contains("The intake is paused")
    })
    .await;
    world.run("resume --inbox").await.succeeded();
    world.number_becomes("SELECT count(*) FROM outbox.inbox", 20).await;
    world.run("doctor").await.succeeded();
}
