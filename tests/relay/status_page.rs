//! The status page in a real browser, and HTTP clients that misbehave.

use std::{io::Write, net::TcpStream};

use crate::support::{World, port_of};

#[tokio::test]
async fn the_page_shows_health_then_a_failure_with_its_command_and_markup_stays_text() {
    let mut world = World::new().await;
    world.insert_many(1, 10, 2).await;
    let relay = world.set("relay.name", "pod-1").relay();
    relay.metric_becomes("outbox_messages{state=\"published\"}", 10.0).await;
    let page = world.page(&relay.http_url().await).await;
    assert!(page.contains(">All is well<") && page.contains("pod-1 (this one)"), "{page}");
    assert_eq!(page.matches("<polyline").count(), 4);

    world.insert("<img src=x onerror=alert(1)>", "private-key", 987_654_321).await;
    relay.metric_becomes("outbox_messages{state=\"retrying\"}", 1.0).await;
    let page = world.page(&relay.http_url().await).await;
    assert!(
        page.contains(">1 row is retrying<") && page.contains("outbox-relay failed retry --reason=returned"),
        "{page}"
    );
    assert!(page.contains("&lt;img src=x") && !page.contains("<img"));
    assert!(!page.contains("private-key") && !page.contains("987654321"));
}

#[tokio::test]
async fn http_is_answered_from_memory_whatever_idle_clients_do() {
    let world = World::new().await;
    let relay = world.relay().active().await;
    let address = ("127.0.0.1", port_of(&relay.http_url().await));
    let mut idle: Vec<_> = (0..300).map(|_| TcpStream::connect(address).unwrap()).collect();
    idle[299].write_all(b"GET /metrics HTT").unwrap();
    world.insert("ok", "", 1).await;
    world.unpublished_becomes(0).await;

    // Any query of the relay's table would now hang.
    let _lock = world.session("BEGIN; LOCK outbox.messages, outbox.failures").await;
    for (path, status) in [("/", 200), ("/status.json", 200), ("/metrics", 200), ("/healthz", 200), ("/other", 404)] {
        assert_eq!(relay.get(path).await.0, status);
    }
    assert!(relay.open_files() < 170);
}
