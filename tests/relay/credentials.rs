//! Passwords and tokens that do not last.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use serde_json::json;

use crate::support::{Server, World};

#[tokio::test]
async fn a_command_gives_each_password_and_an_expired_one_is_an_outage() {
    let mut postgres = Server::new("postgres", "");
    let access =
        postgres.write("hba.conf", "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n");
    postgres.write("extra.conf", &format!("hba_file = '{}'\n", access.display()));
    postgres.start().await;
    let mut world = World::on(&postgres.url(), None).await.furnished().await;
    world.sql("CREATE ROLE brief SUPERUSER LOGIN PASSWORD 'first-secret'").await;
    let amqp_url = world.write_only_account(".*", "broker-secret").await.replace(":broker-secret", "");
    let (url, token) = (world.database_url.replace("postgres@", "brief@"), world.file("token", "first-secret\n"));
    world.set("DATABASE_URL", url).set("AMQP_URL", amqp_url).set("log.level", "trace");
    world.configure("[broker]\npassword_command = ['/bin/echo', 'broker-secret']");
    let relay = world.set("database.password_command", format!("echo noise-secret >&2; /bin/cat {token}")).relay();
    world.insert("ok", "a", 1).await;
    world.unpublished_becomes(0).await;

    world.sql("ALTER ROLE brief PASSWORD 'second-secret'").await;
    world.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'brief'").await;
    relay.logs("password authentication failed").await;
    world.insert("ok", "a", 2).await;
    world.file("token", "second-secret\n");
    world.unpublished_becomes(0).await;
    assert_eq!(world.consume("inbox", 2).await.last(), Some(&2));
    assert_eq!(relay.metric("outbox_published_total").await, 2.0);
    assert!(!relay.log().contains("-secret"), "{}", relay.log());
}

#[tokio::test]
async fn a_command_that_fails_hangs_or_babbles_is_named_and_its_output_is_not() {
    let mut world = World::new().await;
    world.set("database.timeout", "1s");
    for (command, cause) in [
        ("echo out-secret; echo err-secret >&2; exit 3", "exit status: 3"),
        ("echo out-secret; exec /bin/sleep 600", "did not end within database.timeout"),
        ("exec /usr/bin/yes out-secret", "more than 65536 bytes"),
        ("echo out-secret; echo more-secret", "must print one line"),
    ] {
        let status = world.set("database.password_command", command).command(&["status"]).await;
        let status = status.failed_with(1, "database.password_command").failed_with(1, cause);
        assert!(!status.stderr.contains("-secret"), "{status:?}");
    }
}

fn token(key: &KeyPair, seconds: i64) -> String {
    let claims = json!({
        "sub": "relay",
        "aud": ["rabbitmq"],
        "scope": ["rabbitmq.write:*/*/*"],
        "exp": jiff::Timestamp::now().as_second() + seconds,
    });
    let parts =
        [json!({ "alg": "ES256", "kid": "local" }), claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    let random = SystemRandom::new();
    let signer = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, key.serialized_der(), &random).unwrap();
    let signed = parts.join(".");
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signer.sign(&random, signed.as_bytes()).unwrap()))
}

#[tokio::test]
async fn an_oauth_token_is_renewed_on_the_open_connection_and_an_expired_one_costs_no_attempt() {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap();
    let mut broker = Server::new("rabbitmq", "");
    let settings = format!(
        "auth_backends.1 = internal\nauth_backends.2 = rabbit_auth_backend_oauth2\n\
         auth_oauth2.resource_server_id = rabbitmq\nauth_oauth2.signing_keys.local = {}\n",
        broker.write("signing.pem", &key.public_key_pem()).display()
    );
    broker.write("extra.conf", &settings);
    broker.start().await;
    let mut world = World::on(&crate::support::variable("DATABASE_URL"), Some(&broker.url())).await.furnished().await;
    let file = world.file("token", token(&key, 6));
    world.set("AMQP_URL", broker.url().replace("guest:guest", "relay")).set("retry.max_attempts", 1);
    let relay = world.set("broker.password_command", format!("/bin/cat {file}")).relay().active().await;
    let last = token(&key, 16);
    world.file("token", &last);

    world.let_pass(8.0).await;
    world.insert("ok", "a", 1).await;
    world.unpublished_becomes(0).await;
    assert!(!relay.log().contains("WARN") && !relay.log().contains("ERROR"), "{}", relay.log());

    world.let_pass(10.0).await;
    world.insert("ok", "a", 2).await;
    relay.metric_becomes("outbox_broker_up", 0.0).await;
    assert_eq!((world.unpublished().await, world.attempts().await), (1, 0));
    world.file("token", token(&key, 3600));
    world.unpublished_becomes(0).await;
    assert_eq!(world.received().await, [1, 2]);
    assert!(!relay.log().contains(&last[last.len() - 20..]));
}
