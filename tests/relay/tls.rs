//! TLS to both servers with a private authority.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::{Server, World, free_port};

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
             ssl_options.keyfile = {0}/key.pem\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n",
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
    world.set("DATABASE_URL", database_url.replace("postgres@", "certified@")).relay_all().await.succeeded();
    assert_eq!(world.received().await, [1]);
}
