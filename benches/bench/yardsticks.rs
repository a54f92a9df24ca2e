//! What the relay is measured against.

use std::{
    io::{BufReader, Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use lapin::{BasicProperties, options::BasicPublishOptions};
use sqlx::{Connection, Row};

use crate::{
    drain::Work,
    support::{
        World, port_of, variable,
        wire::{self, Frame, long, method, short},
    },
};

/// A socket with an open channel, after one more request.
fn open(amqp_url: &str, last: Vec<u8>) -> (TcpStream, BufReader<TcpStream>) {
    let mut socket = TcpStream::connect(("127.0.0.1", port_of(amqp_url))).unwrap();
    socket.set_nodelay(true).unwrap();
    let mut replies = BufReader::new(socket.try_clone().unwrap());
    let handshake = [
        b"AMQP\0\0\x09\x01".to_vec(),
        method(0, (10, 11), &[&long(b""), &short("PLAIN"), &long(b"\0guest\0guest"), &short("en_US")]),
        [method(0, (10, 31), &[&wire::tuning(0)]), method(0, (10, 40), &[&short("/"), &[0, 0]])].concat(),
        method(1, (20, 10), &[&[0]]),
        last,
    ];
    for request in handshake {
        socket.write_all(&request).unwrap();
        Frame::read(&mut replies).unwrap();
    }
    (socket, replies)
}

/// Messages a second to a consumer that stores nothing, with the intake's prefetch.
pub fn delivery_ceiling(amqp_url: &str, rows: usize) -> f64 {
    let (mut socket, mut frames) = open(amqp_url, method(1, (60, 10), &[&[0; 4], &2000_u16.to_be_bytes(), &[0]]));
    socket.write_all(&method(1, (60, 20), &[&[0, 0], &short("inbox"), &short(""), &[0], &long(b"")])).unwrap();
    let started = Instant::now();
    for tag in 1..=rows as u64 {
        while Frame::read(&mut frames).unwrap().kind != wire::HEADER {}
        if tag % 500 == 0 {
            socket.write_all(&method(1, (60, 80), &[&tag.to_be_bytes(), &[1]])).unwrap();
        }
    }
    rows as f64 / started.elapsed().as_secs_f64()
}

/// Messages a second from a publisher with no database and no library, which writes the same
/// ready-made frames again and again. It keeps to the relay's default caps.
pub fn ceiling(amqp_url: &str, work: Work) -> f64 {
    let (mut socket, mut replies) = open(amqp_url, method(1, (85, 10), &[&[0]]));
    let window = work.window.min((16 << 20) / work.bytes);
    let one = message(work);
    let burst = one.repeat(window);
    let (started, mut sent, mut confirmed) = (Instant::now(), 0, 0);
    while confirmed < work.rows {
        let room = (window - (sent - confirmed)).min(work.rows - sent);
        if room >= (window / 4).min(work.rows - sent) {
            socket.write_all(&burst[..room * one.len()]).unwrap();
            sent += room;
        }
        let confirm = Frame::read(&mut replies).unwrap();
        assert_eq!(confirm.method(), (60, 80), "expected basic.ack");
        confirmed = confirmed.max(u64::from_be_bytes(confirm.payload[4..12].try_into().unwrap()) as usize);
    }
    work.rows as f64 / started.elapsed().as_secs_f64()
}

/// Persistent and mandatory, with the properties that the relay sends and the workload's headers.
fn message(work: Work) -> Vec<u8> {
    let header = |n| [short(&format!("header-{n}")), b"S".to_vec(), long(format!("value-{n}").as_bytes())].concat();
    let key = [short("x-ordering-key"), b"S".to_vec(), long(b"999")].concat();
    let (flags, headers) = (0xb0c8_u16, long(&(0..work.headers).flat_map(header).chain(key).collect::<Vec<_>>()));
    let properties: [&[u8]; 9] = [
        &[0, 60, 0, 0],
        &(work.bytes as u64).to_be_bytes(),
        &flags.to_be_bytes(),
        &short("application/json"),
        &headers,
        &[2],
        &short(&"0".repeat(36)),
        &1_800_000_000_u64.to_be_bytes(),
        &short("outbox-relay:123456"),
    ];
    let mut frames = method(1, (60, 40), &[&[0, 0], &short("events"), &short("ok"), &[1]]);
    frames.extend(wire::frame(wire::HEADER, 1, &properties.concat()));
    frames.extend(vec![b'x'; work.bytes].chunks(131_064).flat_map(|chunk| wire::frame(wire::BODY, 1, chunk)));
    frames
}

/// The same over the stream protocol, into `stream`, with deduplication on and a window of 4,000 or 16 MiB.
pub fn stream_ceiling(work: Work) -> f64 {
    let mut socket = TcpStream::connect(("127.0.0.1", port_of(&variable("STREAM_URL")))).unwrap();
    socket.set_nodelay(true).unwrap();
    let mut replies = BufReader::new(socket.try_clone().unwrap());
    let mut reply = || {
        let mut size = [0; 4];
        replies.read_exact(&mut size).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        replies.read_exact(&mut frame).map(|()| frame).unwrap()
    };
    let frame = |key: u8, parts: &[&[u8]]| long(&[&[0, key, 0, 1], &*parts.concat()].concat());
    let text = |text: &str| [&[0], &*short(text)].concat();
    let login =
        [frame(17, &[&[0; 8]]), frame(18, &[&[0; 4]]), frame(19, &[&[0; 4], &text("PLAIN"), &long(b"\0guest\0guest")])];
    for request in login {
        socket.write_all(&request).map(|()| reply()).unwrap();
    }
    socket.write_all(&frame(20, &[&reply()[4..8], &[0; 4]])).unwrap();
    for request in [frame(21, &[&[0; 4], &text("/")]), frame(1, &[&[0; 5], &text("ceiling"), &text("stream")])] {
        socket.write_all(&request).map(|()| reply()).unwrap();
    }

    let message = long(&[&[0, 0x53, 0x75, 0xb0], &*long(&vec![b'x'; work.bytes])].concat());
    let (window, batch) = (4000.min((16 << 20) / work.bytes), 250.min((1 << 19) / work.bytes));
    let mut publish = frame(2, &[&[0], &(batch as u32).to_be_bytes(), &[&[0; 8], &*message].concat().repeat(batch)]);
    let (started, mut sent, mut confirmed) = (Instant::now(), 0, 0);
    while confirmed < work.rows {
        while sent < work.rows && sent + batch - confirmed <= window {
            for entry in publish[13..].chunks_mut(8 + message.len()) {
                sent += 1;
                entry[..8].copy_from_slice(&(sent as u64).to_be_bytes());
            }
            socket.write_all(&publish).unwrap();
        }
        let confirm = reply();
        assert_eq!(confirm[1], 3, "expected a confirm");
        confirmed += u32::from_be_bytes(confirm[5..9].try_into().unwrap()) as usize;
    }
    confirmed as f64 / started.elapsed().as_secs_f64()
}

/// Messages a second from the usual loop: lock a batch, publish it, await the confirms, update, commit.
pub async fn textbook_loop(world: &World, batch: i64) -> f64 {
    const LOCK: &str = "SELECT id, message_id, payload::text FROM outbox.messages
                        WHERE published_at IS NULL ORDER BY id LIMIT $1 FOR UPDATE SKIP LOCKED";
    let mut database = world.session("SELECT").await;
    world.channel.confirm_select(Default::default()).await.unwrap();
    let (started, mut published) = (Instant::now(), 0);
    while started.elapsed() < Duration::from_secs(5) {
        let mut transaction = database.begin().await.unwrap();
        let rows = sqlx::query(LOCK).bind(batch).fetch_all(&mut *transaction).await.unwrap();
        let publishes = rows.iter().map(async |row| {
            let properties =
                BasicProperties::default().with_delivery_mode(2).with_message_id(row.get::<&str, _>(1).into());
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            let body = row.get::<&str, _>(2).as_bytes();
            world.channel.basic_publish("events".into(), "ok".into(), options, body, properties).await?.await
        });
        published += try_join_all(publishes).await.unwrap().len();
        let ids: Vec<i64> = rows.iter().map(|row| row.get(0)).collect();
        sqlx::query("UPDATE outbox.messages SET published_at = now() WHERE id = ANY($1)")
            .bind(&ids)
            .execute(&mut *transaction)
            .await
            .unwrap();
        transaction.commit().await.unwrap();
        if ids.is_empty() {
            break;
        }
    }
    published as f64 / started.elapsed().as_secs_f64()
}
