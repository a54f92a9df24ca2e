//! A connection to the broker that is read and written at once on the caller's own task, with a clock
//! for heartbeats. It knows no protocol.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, Interval, MissedTickBehavior, interval, timeout},
};
use tokio_rustls::TlsConnector;

use crate::config::{BrokerNode, TlsFiles};

const READ_BYTES: usize = 64 << 10;
const MISSED_HEARTBEATS: u32 = 3;

pub const TLS_FAILED: &str = "the TLS handshake failed; check the port, the host name and broker.tls.ca_file";

/// Gives the whole of a handshake one deadline, and names the address in its error.
pub async fn dial<T>(
    what: &str,
    node: &BrokerNode,
    limit: Duration,
    handshake: impl Future<Output = Result<T>>,
) -> Result<T> {
    let opened = timeout(limit, handshake).await.unwrap_or_else(|_| Err(anyhow!("no answer within {limit:?}")));
    opened.with_context(|| format!("cannot connect to {what} at {}:{}", node.host, node.port))
}

pub struct Socket {
    reader: Box<dyn AsyncRead + Unpin>,
    writer: Box<dyn AsyncWrite + Unpin>,
    incoming: Vec<u8>,
    taken: usize,
    /// What is appended here leaves while `pump` is awaited.
    pub outgoing: Vec<u8>,
    written: usize,
    is_flushed: bool,
    /// Twice in each agreed period, with the frame to send.
    heartbeat: Option<(Interval, Vec<u8>)>,
    heard_at: Instant,
}

impl Socket {
    pub async fn over(stream: TcpStream, node: &BrokerNode, tls: &TlsFiles) -> Result<Self> {
        stream.set_nodelay(true)?;
        let (reader, writer): (Box<dyn AsyncRead + Unpin>, Box<dyn AsyncWrite + Unpin>) = if node.uses_tls {
            let secured =
                TlsConnector::from(Arc::new(tls.client_config()?)).connect(node.host.clone().try_into()?, stream).await;
            let (reader, writer) = tokio::io::split(secured.context(TLS_FAILED)?);
            (Box::new(reader), Box::new(writer))
        } else {
            let (reader, writer) = stream.into_split();
            (Box::new(reader), Box::new(writer))
        };
        let (incoming, outgoing) = Default::default();
        Ok(Self {
            reader,
            writer,
            incoming,
            taken: 0,
            outgoing,
            written: 0,
            is_flushed: true,
            heartbeat: None,
            heard_at: Instant::now(),
        })
    }

    /// A period of zero means none.
    pub fn beat(&mut self, period: Duration, frame: Vec<u8>) {
        self.heartbeat = (!period.is_zero()).then(|| (interval(period / 2), frame));
        self.heartbeat.iter_mut().for_each(|(clock, _)| clock.set_missed_tick_behavior(MissedTickBehavior::Delay));
    }

    pub fn unread(&self) -> &[u8] {
        &self.incoming[self.taken..]
    }

    pub fn take(&mut self, bytes: usize) -> &[u8] {
        self.taken += bytes;
        &self.incoming[self.taken - bytes..self.taken]
    }

    /// Returns once more has been read, and so never unless `may_read`. Safe to cancel.
    pub async fn pump(&mut self, may_read: bool) -> Result<()> {
        self.incoming.drain(..std::mem::take(&mut self.taken));
        self.incoming.reserve(READ_BYTES);
        loop {
            let unwritten = &self.outgoing[self.written..];
            let has_output = !unwritten.is_empty() || !self.is_flushed;
            let writing = async {
                if unwritten.is_empty() {
                    self.writer.flush().await.map(|()| 0)
                } else {
                    self.writer.write(unwritten).await
                }
            };
            let beating = async {
                let (clock, _) = self.heartbeat.as_mut()?;
                clock.tick().await;
                Some(clock.period() * 2)
            };
            tokio::select! {
                biased;
                bytes = writing, if has_output => self.wrote(bytes?),
                bytes = self.reader.read_buf(&mut self.incoming), if may_read => {
                    ensure!(bytes? > 0, "the broker closed the connection");
                    self.heard_at = Instant::now();
                    return Ok(());
                }
                Some(period) = beating => {
                    self.heard_at = if may_read { self.heard_at } else { Instant::now() };
                    ensure!(self.heard_at.elapsed() < period * MISSED_HEARTBEATS, "the broker's heartbeats have stopped");
                    self.outgoing.extend(self.heartbeat.iter().flat_map(|(_, frame)| frame));
                }
                else => std::future::pending().await,
            }
        }
    }

    fn wrote(&mut self, bytes: usize) {
        (self.written, self.is_flushed) = (self.written + bytes, bytes == 0);
        // Under a steady load it may never be empty.
        if self.written >= self.outgoing.len() - self.written {
            self.outgoing.drain(..std::mem::take(&mut self.written));
        }
    }
}
