//! Connection strings as services have them.

use crate::support::{Connects, Server, World, free_port, port_of};

#[tokio::test]
async fn a_string_that_works_in_psql_or_in_a_framework_works_here() {
    let mut postgres = Server::new("postgres", "");
    let folder = postgres.path().display().to_string();
    postgres.write("extra.conf", &format!("unix_socket_directories = '{folder}'\n"));
    postgres.start().await;
    let mut world = World::on(&postgres.url(), None).await.furnished().await;
    let (name, port, closed) = (world.name.clone(), postgres.port, free_port());
    for string in [
        format!("postgresql://postgres:unused@/{name}?host={folder}&port={port}"),
        format!("postgresql://postgres@{}:{port}/{name}?sslmode=require", folder.replace('/', "%2F")),
        format!("host=127.0.0.1 port={port} user=postgres dbname='{name}'"),
        format!("password=a;b host=127.0.0.1 port={port} user=postgres dbname={name}"),
        format!("hostaddr=127.0.0.1 port={port} user=postgres dbname={name}"),
        format!("postgres://postgres@127.0.0.1:{closed},127.0.0.1:{port}/{name}?target_session_attrs=read-write"),
    ] {
        assert_eq!(
            world.set("DATABASE_URL", &string).connects().await,
            Connects { psql: true, relay: true },
            "{string}"
        );
    }
    for string in [
        format!("postgresql+psycopg://postgres@127.0.0.1:{port}/{name}"),
        format!("jdbc:postgresql://127.0.0.1:{port}/{name}?user=postgres&reWriteBatchedInserts=true"),
        format!("postgresql://postgres@127.0.0.1:{port}/{name}?schema=public&connection_limit=5"),
        format!(
            "Host=127.0.0.1;Port={port};Username=postgres;Database={name};Maximum Pool Size=5;Trust Server Certificate=false"
        ),
    ] {
        world.set("DATABASE_URL", string).command(&["status"]).await.succeeded();
    }
    world.set("DATABASE_URL", format!("dbname={name}")).set("PGHOST", folder).set("PGPORT", port);
    assert_eq!(world.set("PGUSER", "postgres").connects().await, Connects { psql: true, relay: true });
}

#[tokio::test]
async fn among_several_hosts_the_relay_finds_the_writable_one_and_follows_a_failover() {
    let mut primary = Server::started("postgres", "").await;
    let mut world = World::on(&primary.url(), None).await.furnished().await;
    let mut standby = Server::in_front_of("standby", &primary.url()).await;
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", standby.port, port_of(&world.database_url));
    let url = format!("postgres://postgres@{hosts}/{}", world.name);
    let _relay = world.set("DATABASE_URL", url).relay();
    world.insert("ok", "a", 1).await;
    world.unpublished_becomes(0).await;

    standby.fall_behind(&world).await;
    primary.signal(nix::sys::signal::Signal::SIGINT);
    primary.process.take().unwrap().finish().await;
    standby.promote().await;
    world.database_url = crate::support::at_port(&world.database_url, standby.port);
    world.insert("ok", "a", 2).await;
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await, [1, 2]);
}
