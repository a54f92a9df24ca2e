//! A broker that answers publishes as a script says, for what RabbitMQ cannot be made to do on cue.

use std::{
    collections::HashMap,
    io::{BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use super::wire::{self, Frame, long, method, short};

#[derive(Clone)]
pub struct Publish {
    /// The payload.
    pub number: i64,
    channel: u16,
    tag: u64,
    content: Vec<u8>,
}

pub struct Peer(TcpStream);

impl Peer {
    pub fn ack(&mut self, publish: &Publish, multiple: bool) {
        self.send(&method(publish.channel, (60, 80), &[&publish.tag.to_be_bytes(), &[multiple.into()]]));
    }

    pub fn nack(&mut self, publish: &Publish, multiple: bool) {
        self.send(&method(publish.channel, (60, 120), &[&publish.tag.to_be_bytes(), &[multiple.into()]]));
    }

    pub fn give_back(&mut self, publish: &Publish) {
        let arguments: [&[u8]; 4] = [&312_u16.to_be_bytes(), &short("NO_ROUTE"), &short("events"), &short("ok")];
        self.send(&[method(publish.channel, (60, 50), &arguments), publish.content.clone()].concat());
    }

    pub fn block(&mut self) {
        self.send(&method(0, (10, 60), &[&short("low on memory")]));
    }

    pub fn hang_up(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }

    fn send(&mut self, bytes: &[u8]) {
        let _ = self.0.write_all(bytes);
    }
}

pub struct ScriptedBroker {
    pub url: String,
    published: Arc<Mutex<Vec<i64>>>,
}

impl ScriptedBroker {
    pub fn start(script: impl FnMut(&mut Peer, Publish) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let broker = Self { url: format!("amqp://{}", listener.local_addr().unwrap()), published: Arc::default() };
        let (script, published) = (Arc::new(Mutex::new(script)), broker.published.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (script, published) = (script.clone(), published.clone());
                thread::spawn(move || {
                    serve(stream, |peer, publish| {
                        published.lock().unwrap().push(publish.number);
                        script.lock().unwrap()(peer, publish);
                    })
                });
            }
        });
        broker
    }

    pub fn published(&self) -> Vec<i64> {
        self.published.lock().unwrap().clone()
    }
}

fn serve(stream: TcpStream, mut on_publish: impl FnMut(&mut Peer, Publish)) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut peer, mut input) = (Peer(stream.try_clone()?), BufReader::new(stream));
    input.read_exact(&mut [0; 8])?;
    peer.send(&method(0, (10, 10), &[&[0, 9], &long(b""), &long(b"PLAIN"), &long(b"en_US")]));
    let mut tags: HashMap<u16, u64> = HashMap::new();
    loop {
        let frame = Frame::read(&mut input)?;
        let channel = frame.channel;
        if frame.kind == wire::HEARTBEAT {
            peer.send(&wire::frame(wire::HEARTBEAT, 0, &[]));
            continue;
        }
        match frame.method() {
            (10, 11) => peer.send(&method(0, (10, 30), &[&wire::tuning(60)])),
            (10, 40) => peer.send(&method(0, (10, 41), &[&short("")])),
            (10, 50) => peer.send(&method(0, (10, 51), &[])),
            (20, 10) => peer.send(&method(channel, (20, 11), &[&long(b"")])),
            (20, 40) => peer.send(&method(channel, (20, 41), &[])),
            (85, 10) => peer.send(&method(channel, (85, 11), &[])),
            (60, 40) => {
                let (header, body) = (Frame::read(&mut input)?, Frame::read(&mut input)?);
                let content = [
                    wire::frame(wire::HEADER, channel, &header.payload),
                    wire::frame(wire::BODY, channel, &body.payload),
                ];
                let tag = tags.entry(channel).or_default();
                *tag += 1;
                let number = String::from_utf8_lossy(&body.payload).parse().unwrap();
                on_publish(&mut peer, Publish { number, channel, tag: *tag, content: content.concat() });
            }
            _ => {}
        }
    }
}
