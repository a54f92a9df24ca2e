//! TLS to both servers with a private authority.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::{Connects, Process, Server, World, free_port};

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate for `localhost`, and its key.
fn issue(authority: &CertifiedIssuer<'_, KeyPair>, name: &str) -> [String; 2] {
    let (key, mut parameters) =
        (KeyPair::generate().unwrap(), CertificateParams::new(["localhost".to_owned()]).unwrap());
    parameters.distinguished_name.push(DnType::CommonName, name);
    [parameters.signed_by(&key, authority).unwrap().pem(), key.serialize_pem()]
}

fn set_for_both(world: &mut World, setting: &str, pem: &str) {
    let path = world.file(setting, pem);
    world.set(&format!("database.tls.{setting}"), &path).set(&format!("broker.tls.{setting}"), path);
}

#[tokio::test]
async fn a_private_authority_is_trusted_a_wrong_one_is_not_and_client_certificates_are_shown() {
    let ours = authority("ours");
    let ([certificate, key], [client_certificate, client_key]) = (issue(&ours, "server"), issue(&ours, "certified"));
    let (mut postgres, mut broker, port) = (Server::new("postgres", ""), Server::new("rabbitmq", ""), free_port());
    let stream_port = free_port();
    for server in [&postgres, &broker] {
        for (name, pem) in [("ca.pem", &ours.pem()), ("cert.pem", &certificate), ("key.pem", &key)] {
            server.write(name, pem);
        }
    }
    let access =
        postgres.write("hba.conf", "host all postgres 127.0.0.1/32 trust\nhostssl all certified 127.0.0.1/32 cert\n");
    postgres.write(
        "extra.conf",
        &format!("ssl = on\nssl_ca_file = '../ca.pem'\nssl_cert_file = '../cert.pem'\nssl_key_file = '../key.pem'\nhba_file = '{}'\n", access.display()),
    );
    broker.write(
        "extra.conf",
        &format!(
            "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.cacertfile = {0}/ca.pem\nssl_options.certfile = {0}/cert.pem\n\
             ssl_options.keyfile = {0}/key.pem\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
             stream.listeners.tcp = none\nstream.listeners.ssl.1 = 127.0.0.1:{stream_port}\n",
            broker.path().display()
        ),
    );
    tokio::join!(postgres.start(), broker.start());
    let mut world = World::on(&postgres.url(), Some(&broker.url())).await.furnished().await;
    world.sql("CREATE ROLE certified SUPERUSER LOGIN").await;
    world.insert("ok", "", 1).await;
    let database_url = world.database_url.replace("127.0.0.1", "localhost");
    world.set("DATABASE_URL", &database_url).set("AMQP_URL", format!("amqps://localhost:{port}"));
    set_for_both(&mut world, "ca_file", &authority("theirs").pem());
    world.command(&["doctor"]).await.failed_with(1, "database.tls").failed_with(1, "broker.tls.ca_file");

    world.file("ca_file", ours.pem());
    world.command(&["doctor"]).await.failed_with(1, "as postgres, with TLS").failed_with(1, "FAULT broker");
    world
        .set("DATABASE_URL", database_url.replace("localhost", "127.0.0.1"))
        .command(&["status"])
        .await
        .failed_with(1, "check the host name");

    set_for_both(&mut world, "cert_file", &client_certificate);
    set_for_both(&mut world, "key_file", &client_key);
    world.queue("stream", "stream", &[]).await;
    world.stream_many(2, 5000, 1).await;
    world.list_stream().set("streams.url", format!("rabbitmq-stream+tls://localhost:{stream_port}"));
    world.set("DATABASE_URL", database_url.replace("postgres@", "certified@")).relay_all().await.succeeded();
    assert_eq!((world.received().await, world.streamed().await), (vec![1], Vec::from_iter(2..=5000)));
    world.set("streams.url", format!("rabbitmq-stream+tls://127.0.0.1:{stream_port}"));
    world.command(&["doctor"]).await.failed_with(1, "the TLS handshake failed");
}

#[tokio::test]
async fn each_way_of_asking_for_security_is_refused_by_a_server_without_tls() {
    let mut world = World::new().await;
    let url = world.database_url.clone();
    let of_libpq =
        ["ssl=true", "sslmode=require", "sslmode=verify-full", "channel_binding=require", "gssencmode=require"];
    let of_others =
        ["ssl=require", "ssl=1", "ssl-mode=verify-full", "sslaccept=strict", "sslMode=REQUIRE", "encrypt=true"];
    let mistyped =
        ["sslmode=require&sslmode=", "schema=a?sslmode=require", "schema=a;ssl=true", "sslmode%3Drequire", "ssl"];
    for parameter in of_libpq.iter().chain(&of_others).chain(&mistyped) {
        world.set("DATABASE_URL", format!("{url}?{parameter}"));
        assert_eq!(world.connects().await, Connects { psql: false, relay: false }, "{parameter}");
    }
    for parameter in ["sslmode=prefer", "sslmode=allow", "channel_binding=prefer", "gssencmode=disable"] {
        world.set("DATABASE_URL", format!("{url}?{parameter}"));
        assert_eq!(world.connects().await, Connects { psql: true, relay: true }, "{parameter}");
    }
    world.set("DATABASE_URL", url).set("PGSSLMODE", "require");
    assert_eq!(world.connects().await, Connects { psql: false, relay: false });
}

async fn postgres_with(certificate: &str, key: &str) -> (Server, World) {
    let mut postgres =
        Server::new("postgres", "ssl = on\nssl_cert_file = '../cert.pem'\nssl_key_file = '../key.pem'\n");
    postgres.write("cert.pem", certificate);
    postgres.write("key.pem", key);
    postgres.start().await;
    let world = World::on(&postgres.url(), None).await.furnished().await;
    (postgres, world)
}

#[tokio::test]
async fn each_mode_trusts_what_psql_trusts_and_a_named_root_replaces_the_systems() {
    let public = authority("public");
    let [certificate, key] = issue(&public, "server");
    let (_postgres, mut world) = postgres_with(&certificate, &key).await;
    let (right, wrong) = (world.file("right.pem", public.pem()), world.file("wrong.pem", authority("other").pem()));
    let url = world.set("SSL_CERT_FILE", &right).database_url.clone();
    for (host, mode, root, connects) in [
        ("localhost", "require", &right, true),
        ("localhost", "require", &wrong, false),
        ("127.0.0.1", "verify-ca", &right, true),
        ("localhost", "verify-ca", &wrong, false),
        ("localhost", "verify-full", &right, true),
        ("127.0.0.1", "verify-full", &right, false),
        ("localhost", "verify-full", &wrong, false),
    ] {
        world.set("DATABASE_URL", format!("{}?sslmode={mode}&sslrootcert={root}", url.replace("127.0.0.1", host)));
        assert_eq!(world.connects().await, Connects { psql: connects, relay: connects }, "{host} {mode} {root}");
    }
    // Older versions of psql know neither.
    for parameter in ["sslrootcert=system", "sslaccept=strict"] {
        world.set("DATABASE_URL", format!("{}?{parameter}", url.replace("127.0.0.1", "localhost")));
        world.set("SSL_CERT_FILE", &right).command(&["status"]).await.succeeded();
        world.set("SSL_CERT_FILE", &wrong).command(&["status"]).await.failed_with(1, "did not sign it");
    }
}

#[tokio::test]
async fn a_certificate_made_as_the_postgres_manual_says_works_or_the_message_has_the_cure() {
    let folder = tempfile::TempDir::new().unwrap();
    let make = async |extensions: &str| {
        let words = format!("req -new -x509 -nodes -out cert -keyout key -subj /CN=localhost {extensions}");
        let mut openssl = std::process::Command::new("openssl");
        Process::spawn(openssl.args(words.split_whitespace()).current_dir(&folder)).finish().await.succeeded();
        ["cert", "key"].map(|name| std::fs::read_to_string(folder.path().join(name)).unwrap())
    };
    let cure = "-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=DNS:localhost";
    for extensions in ["", cure] {
        let [certificate, key] = make(extensions).await;
        let (_postgres, mut world) = postgres_with(&certificate, &key).await;
        let (url, root) = (world.database_url.replace("127.0.0.1", "localhost"), world.file("root.crt", certificate));
        for mode in ["allow", "prefer", "require"] {
            world.set("DATABASE_URL", format!("{url}?sslmode={mode}"));
            assert_eq!(world.connects().await, Connects { psql: true, relay: true }, "{mode}");
        }
        let verified = world.set("DATABASE_URL", format!("{url}?sslmode=verify-full&sslrootcert={root}"));
        let status = verified.command(&["status"]).await;
        if extensions.is_empty() {
            status.failed_with(1, &cure.replace("localhost", "HOST"))
        } else {
            status.succeeded()
        };
    }
}
