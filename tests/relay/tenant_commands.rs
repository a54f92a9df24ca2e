//! The commands and the page, across many outboxes.

use serde_json::Value;

use crate::support::{World, eventually};

/// `outbox_3` has a dead row that holds another, and `outbox_old` is not migrated.
async fn troubled() -> World {
    let mut world = World::with_tenants(8).await;
    world.insert_in(3, "CASE n WHEN 1 THEN 'nowhere' ELSE 'ok' END", 1, 2, 1).await;
    world.insert_in(5, "'ok'", 3, 3, 1).await;
    world.set("retry.max_attempts", 1).relay_all().await.failed_with(1, "outbox_3");
    world.sql("CREATE SCHEMA outbox_old; CREATE SCHEMA outbox_foreign; CREATE TABLE outbox_foreign.theirs ()").await;
    world
}

fn names(report: &Value) -> Vec<&str> {
    report["outboxes"].as_array().unwrap().iter().map(|outbox| outbox["outbox"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn status_doctor_and_the_page_put_the_worst_first() {
    let world = troubled().await;
    let relay = world.relay();
    relay.metric_becomes("outbox_named_messages{outbox=\"outbox_3\",state=\"dead\"}", 1.0).await;

    let status = world.run("status --json").await.failed_with(1, "this failed for outbox_old").json();
    assert_eq!(
        (&names(&status)[..2], names(&status).len(), &status["held"]),
        (&["outbox_old", "outbox_3"][..], 9, &1.into())
    );
    let text = world.run("status").await.stdout;
    assert!(text.lines().nth(2).unwrap().contains("rows have failed (returned)") && text.contains("resting"), "{text}");
    assert!(world.run("status --outbox outbox_7").await.succeeded().stdout.contains("watching while the outbox rests"));

    let doctor = world.run("doctor").await.failed_with(1, "Faults found: 2.").stdout;
    assert!(doctor.starts_with("FAULT") && doctor.contains("failed retry --outbox='outbox_3'"), "{doctor}");
    assert!(doctor.lines().count() < 25, "{doctor}");

    let page =
        async |query: &str| serde_json::from_str::<Value>(&relay.get(&format!("/status.json{query}")).await.1).unwrap();
    eventually("the page has both", async || names(&page("").await)[..2] == ["outbox_old", "outbox_3"]).await;
    assert_eq!(page("?outbox=outbox_3").await["problems"][0], "1 row is dead");
    assert_eq!(relay.get("/status.json?outbox=other").await.0, 404);
    let html = world.page(&relay.http_url().await).await;
    assert!(html.contains("1 outbox is failing") && html.contains("href=\"?outbox=outbox_3\""), "{html}");
    assert!(
        world.page(&format!("{}/?outbox=outbox_3", relay.http_url().await)).await.contains("outbox_3: 1 row is dead")
    );
}

#[tokio::test]
async fn migrate_goes_on_past_an_outbox_that_fails_and_leaves_other_schemas_alone() {
    let world = troubled().await;
    world.sql("DELETE FROM outbox_0.schema_migrations WHERE version > 4").await;
    let told = world.run("migrate").await.failed_with(1, "this failed for outbox_0").stdout;
    assert!(told.starts_with("== outbox_0\nerror") && told.contains("and 2 more\nthe schema is up to date"), "{told}");
    assert_eq!(world.number("SELECT count(*) FROM outbox_old.messages").await, 0);
    assert_eq!(world.number("SELECT count(*) FROM pg_tables WHERE schemaname = 'outbox_foreign'").await, 1);

    world.run("migrate --outbox other").await.failed_with(2, "only those like outbox_*");
    assert_eq!(world.run("migrate --print --from 5").await.succeeded().stdout.matches("CREATE SEQUENCE").count(), 9);
}

#[tokio::test]
async fn commands_act_on_all_outboxes_unless_they_go_by_id() {
    let world = troubled().await;
    world.run("migrate").await.succeeded();
    let _relay = world.relay();
    let listed = world.run("failed list").await.succeeded().stdout;
    assert!(listed.starts_with("== outbox_3\nID") && listed.matches("No row is").count() == 1, "{listed}");
    assert_eq!(names(&world.run("show --key 0 --json").await.succeeded().json()), ["outbox_3", "outbox_5"]);
    world.run("show --key absent").await.failed_with(1, "there is no such row");
    for line in ["failed retry 1", "cancel 2 --yes", "erase 1 --yes", "replay --from-id 1", "replay stop 1"] {
        world.run(line).await.failed_with(2, "name one with --outbox");
    }

    world.run("pause").await.succeeded();
    world.insert_in(0, "'ok'", 4, 4, 0).await;
    world.run("failed retry 1 --outbox outbox_3 --set-routing-key ok").await.succeeded();
    world.run("resume --outbox outbox_3").await.succeeded();
    world.is_drained([3]).await;
    assert_eq!(world.unpublished_in([0]).await, 1);
    world.run("resume").await.succeeded();
    world.is_drained([0]).await;
    world.run("replay --key 0 --wait").await.succeeded();
    assert_eq!(world.received().await, [3, 1, 2, 4, 1, 2, 3]);
}

#[tokio::test]
async fn the_granted_role_serves_every_tenant() {
    let mut world = World::with_tenants(2).await;
    let [_, url, _] = world.roles("SELECT").await;
    world.run(&format!("migrate --grants relay={}_outbox_relay", world.name)).await.succeeded();
    let mut relay = world.set("DATABASE_URL", url).relay();
    relay.metric_becomes("outbox_outboxes{state=\"resting\"}", 2.0).await;
    world
        .number_becomes("SELECT count(*) FROM outbox_0.members WHERE report -> 'report' -> 'has_broker' = 'true'", 1)
        .await;
    world.insert_in(1, "'ok'", 1, 1, 0).await;
    world.is_drained([1]).await;
    world.run("doctor").await.succeeded();
    assert!(!relay.stop().await.succeeded().stderr.contains("ERROR"));
    assert_eq!(world.number("SELECT count(*) FROM outbox_0.members").await, 0);
}

#[tokio::test]
async fn a_renamed_schema_is_refused_until_its_functions_have_followed() {
    let world = World::with_tenants(1).await;
    let stale = "SELECT count(*) FROM (SELECT prosrc FROM pg_proc UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger) t WHERE prosrc ~ 'outbox_0'";
    world.insert_in(0, "'ok'", 1, 1, 0).await;
    world.sql(r#"CREATE FUNCTION outbox_0.theirs() RETURNS text LANGUAGE sql AS $$ SELECT '"outbox_0".x' $$"#).await;
    world.sql("ALTER SCHEMA outbox_0 RENAME TO outbox_1").await;
    world.run("status --outbox outbox_1").await.failed_with(1, "was renamed, and its functions still use outbox_0");
    world
        .run("status --outbox outbox_0")
        .await
        .failed_with(1, "or make it with `outbox-relay migrate --outbox outbox_0`");
    world.run("migrate --outbox outbox_0").await.failed_with(1, "the schema outbox_1 once had the name outbox_0");

    assert!(
        world.run("migrate --outbox outbox_*").await.succeeded().stdout.contains("== outbox_1\ndone: the functions")
    );
    assert_eq!(world.number(stale).await, 1, "only the function that is not the relay's");
    world.insert_in(1, "'ok'", 2, 2, 0).await;

    let script = world.run("migrate --outbox outbox_2 --print --renamed-from outbox_1").await.succeeded().stdout;
    world.sql(&format!("ALTER SCHEMA outbox_1 RENAME TO outbox_2; {script}")).await;
    world.run("migrate --outbox outbox_1").await.succeeded();
    world.insert_in(2, "'ok'", 3, 3, 0).await;
    world.relay_all().await.succeeded();
    assert_eq!(world.received().await, [1, 2, 3]);
}
