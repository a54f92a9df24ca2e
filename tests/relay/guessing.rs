//! What `init` and `doctor` make of tables that no preset knows.

use crate::support::World;

async fn init(world: &World, table: &str) -> String {
    world.command(&["init", "--table", table, "-o", "-"]).await.succeeded().stdout
}

#[tokio::test]
async fn each_unread_column_that_may_hold_state_is_asked_about() {
    let world = World::new().await;
    world.sql("CREATE TYPE mood AS ENUM ('fresh', 'stale')").await;
    let common =
        "id bigserial, topic text, payload json, processed_at timestamptz, created_at timestamptz, tenant_id int";
    let (debezium, doubtful) = (
        "id uuid, aggregatetype text, aggregateid text, type text, payload json",
        [
            "abandoned_at timestamptz",
            "kind mood",
            "not_sent boolean",
            "flag smallint",
            "listener_id text",
            "gave_up text",
            "disposition text",
        ],
    );
    for (number, (others, column)) in
        doubtful.map(|column| (common, column)).into_iter().chain([(debezium, "sent boolean")]).enumerate()
    {
        world.sql(&format!("CREATE TABLE box_{number} ({others}, {column})")).await;
        let settings = init(&world, &format!("box_{number}")).await;
        let asked: Vec<_> = settings
            .lines()
            .filter_map(|line| line.strip_suffix(" = \"?\""))
            .filter(|name| *name != "history")
            .collect();
        assert_eq!(asked, [column.split(' ').next().unwrap()], "{settings}");
    }
}

#[tokio::test]
async fn nothing_is_sent_before_the_answer_and_a_not_before_column_and_a_uuid_are_mapped() {
    let mut world = World::new().await;
    world
        .sql(
            "CREATE TABLE box (id bigserial PRIMARY KEY, ref uuid UNIQUE DEFAULT gen_random_uuid(), queue text DEFAULT 'inbox',
                               payload json, send_after timestamptz, sent_at timestamptz, abandoned_at timestamptz);
             INSERT INTO box (payload, send_after, abandoned_at) VALUES ('1', NULL, now()), ('2', now() + '1h', NULL), ('3', now(), NULL)",
        )
        .await;
    let settings = init(&world, "box").await;
    world.configure(&settings).command(&["migrate"]).await.succeeded();
    world.relay_all().await.failed_with(2, "table.answers.abandoned_at");
    world.set("table.pending", "sent_at IS NULL AND abandoned_at IS NULL").set("table.answers.abandoned_at", "checked");
    world.relay_all().await.succeeded();
    let [message] = world.drain("inbox").await.try_into().unwrap();
    let id = message.properties.message_id().as_ref().unwrap().to_string();
    assert_eq!(world.texts("SELECT ref FROM box WHERE id = 3").await, [id]);
}

#[tokio::test]
async fn a_routing_key_that_is_only_a_type_and_a_body_that_is_encoded_twice_are_asked_about() {
    let mut world = World::new().await;
    world.sql("CREATE TABLE box (id serial PRIMARY KEY, event_type text, payload jsonb, sent boolean)").await;
    world.sql(r#"INSERT INTO box (event_type, payload) VALUES ('inbox', to_jsonb('{"a": 1}'::text))"#).await;
    let settings = init(&world, "box").await;
    let run = world.configure(&settings).relay_all().await;
    run.failed_with(2, "table.answers.messages").failed_with(2, "table.answers.encoded_twice");
}

#[tokio::test]
async fn a_large_object_is_sent_and_not_its_number() {
    for kind in ["text", "oid"] {
        let mut world = World::new().await;
        world.sql(&format!("CREATE TABLE box (id serial PRIMARY KEY, queue text, payload {kind}, sent boolean)")).await;
        world.sql("INSERT INTO box (queue, payload) VALUES ('inbox', lo_from_bytea(0, '7'))").await;
        let settings = init(&world, "box").await;
        world.configure(&settings).command(&["migrate", "--alter-table"]).await.succeeded();
        world.relay_all().await.succeeded();
        assert_eq!(world.received().await, [7]);
        let doctor = world.set("table.columns.payload", "payload::text").command(&["doctor"]).await;
        doctor.failed_with(1, "lo_get(payload::text::oid)");
    }
}

#[tokio::test]
async fn doctor_finds_the_routing_keys_that_the_broker_would_return() {
    let world = World::new().await;
    world.exchange("inner", false, &[]).await;
    world
        .channel
        .exchange_bind("inner".into(), "events".into(), "#.b".into(), Default::default(), Default::default())
        .await
        .unwrap();
    world.bind("inbox", "inner", "a.*").await;
    for key in ["ok", "ok.a.b", "okay", "a.b", "a.a.b", "b", ""] {
        world.insert(key, "", 1).await;
    }
    let file = world.file("definitions.json", world.definitions().await);
    let report = world.command(&["doctor", "--definitions", &file]).await.failed_with(1, "no queue takes").stdout;
    let mut foreseen: Vec<_> = report
        .lines()
        .filter(|line| line.contains("no queue takes"))
        .filter_map(|line| line.split('"').nth(1))
        .collect();
    foreseen.sort_unstable();
    world.relay_all().await.failed_with(1, "4 rows failed");
    assert_eq!(
        world.texts(r#"SELECT routing_key FROM outbox.unpublished ORDER BY routing_key COLLATE "C""#).await,
        foreseen
    );
}

#[tokio::test]
async fn doctor_warns_of_json_that_was_encoded_twice() {
    let world = World::new().await;
    world.insert("ok", "", 1).await;
    assert!(!world.command(&["doctor"]).await.stdout.contains("encoded twice"));
    world.sql(r#"UPDATE outbox.messages SET payload = to_json('{"a": 1}'::text)"#).await;
    assert!(world.command(&["doctor"]).await.stdout.contains("encoded twice"));
}
