//! A TCP proxy on loopback that can be cut, frozen, slowed or pointed elsewhere.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU16, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use super::{at_port, port_of};

#[derive(Default)]
struct State {
    target: AtomicU16,
    is_down: AtomicBool,
    is_closed: AtomicBool,
    accepted: AtomicUsize,
    /// Connections with a number below this pass nothing more.
    frozen_below: AtomicUsize,
    swallowed_bytes: AtomicUsize,
    /// A connection is read no further once it has passed this much one way. 0 means no limit.
    stall_after_bytes: AtomicUsize,
    sockets: Mutex<Vec<TcpStream>>,
}

pub struct Proxy {
    pub url: String,
    state: Arc<State>,
}

impl Proxy {
    pub fn to(url: &str) -> Self {
        Self::with_round_trip(url, Duration::ZERO)
    }

    pub fn with_round_trip(url: &str, round_trip: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { url: at_port(url, listener.local_addr().unwrap().port()), state: Arc::default() };
        proxy.point_at(url);
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.is_closed.load(SeqCst)) {
                let mut sockets = state.sockets.lock().unwrap();
                let number = state.accepted.fetch_add(1, SeqCst);
                if state.is_down.load(SeqCst) {
                    continue;
                }
                let Ok(server) = TcpStream::connect(("127.0.0.1", state.target.load(SeqCst))) else { continue };
                pass(&client, &server, number, round_trip / 2, &state);
                pass(&server, &client, number, round_trip / 2, &state);
                sockets.extend([client, server]);
            }
        });
        proxy
    }

    pub fn point_at(&self, url: &str) {
        self.state.target.store(port_of(url), SeqCst);
    }

    /// Closes the open connections. New ones work.
    pub fn cut(&self) {
        for socket in self.state.sockets.lock().unwrap().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn go_down(&self) {
        self.state.is_down.store(true, SeqCst);
        self.cut();
    }

    pub fn come_up(&self) {
        self.state.is_down.store(false, SeqCst);
        self.state.frozen_below.fetch_min(self.accepted(), SeqCst);
    }

    /// The open connections swallow all from now on. New ones work.
    pub fn freeze(&self) {
        self.state.frozen_below.store(self.accepted(), SeqCst);
    }

    /// New connections too are accepted and never answered, until `come_up`.
    pub fn freeze_all(&self) {
        self.state.frozen_below.store(usize::MAX, SeqCst);
    }

    /// Unlike a frozen connection, a stalled one makes the sender wait.
    pub fn stall_after(&self, bytes: usize) {
        self.state.stall_after_bytes.store(bytes, SeqCst);
    }

    pub fn accepted(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    pub fn swallowed_bytes(&self) -> usize {
        self.state.swallowed_bytes.load(SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_closed.store(true, SeqCst);
        self.cut();
        let _ = TcpStream::connect(("127.0.0.1", port_of(&self.url)));
    }
}

fn pass(from: &TcpStream, to: &TcpStream, number: usize, delay: Duration, state: &Arc<State>) {
    let (mut from, mut to, state) = (from.try_clone().unwrap(), to.try_clone().unwrap(), state.clone());
    to.set_nodelay(true).unwrap();
    let (sender, chunks) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
    thread::spawn(move || {
        let (mut buffer, mut passed) = (vec![0; 1 << 16], 0);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            passed += length;
            while (1..passed).contains(&state.stall_after_bytes.load(SeqCst)) && !state.is_closed.load(SeqCst) {
                thread::sleep(Duration::from_millis(50));
            }
            if number < state.frozen_below.load(SeqCst) {
                state.swallowed_bytes.fetch_add(length, SeqCst);
            } else if sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, chunk) in chunks {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&chunk).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
