//! Just enough of AMQP's framing for the scripted broker and the benchmark's bare publisher.

use std::io::Read;

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;

pub struct Frame {
    pub kind: u8,
    pub channel: u16,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn read(stream: &mut impl Read) -> std::io::Result<Self> {
        let mut head = [0; 7];
        stream.read_exact(&mut head)?;
        let mut payload = vec![0; u32::from_be_bytes(head[3..].try_into().unwrap()) as usize + 1];
        stream.read_exact(&mut payload)?;
        payload.pop();
        Ok(Self { kind: head[0], channel: u16::from_be_bytes([head[1], head[2]]), payload })
    }

    /// The class and method numbers.
    pub fn method(&self) -> (u8, u8) {
        (self.payload[1], self.payload[3])
    }
}

pub fn frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    [&[kind][..], &channel.to_be_bytes(), &(payload.len() as u32).to_be_bytes(), payload, &[0xce]].concat()
}

pub fn method(channel: u16, (class, method): (u8, u8), arguments: &[&[u8]]) -> Vec<u8> {
    frame(METHOD, channel, &[vec![0, class, 0, method], arguments.concat()].concat())
}

pub fn short(text: &str) -> Vec<u8> {
    [&[text.len() as u8], text.as_bytes()].concat()
}

pub fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// The arguments of connection.tune and tune-ok.
pub fn tuning(heartbeat_seconds: u16) -> Vec<u8> {
    [&2047_u16.to_be_bytes()[..], &131_072_u32.to_be_bytes(), &heartbeat_seconds.to_be_bytes()].concat()
}
