//! Logs go to standard error.

use std::{io::IsTerminal, sync::OnceLock, time::Duration};

use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Layer,
    filter::Targets,
    fmt::{self, writer::BoxMakeWriter},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::config;

const QUEUED_LINES: usize = 1024;
const LAST_WORDS_DEADLINE: Duration = Duration::from_millis(500);

static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

/// The lines that the daemon has yet to write.
pub struct Backlog(WorkerGuard);

pub fn init(log: &config::Log) {
    install(log, BoxMakeWriter::new(std::io::stderr));
}

/// For the daemon, which must not stop when the reader of its log does. Lines are dropped then.
pub fn init_lossy(log: &config::Log) -> Backlog {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).thread_name("log");
    let (writer, guard) = builder.finish(std::io::stderr());
    DROPPED.get_or_init(|| writer.error_counter());
    install(log, BoxMakeWriter::new(writer));
    Backlog(guard)
}

pub fn dropped_lines() -> usize {
    DROPPED.get().map_or(0, ErrorCounter::dropped_lines)
}

impl Backlog {
    /// Writes it out, and then runs `last_words`, unless the reader keeps them waiting.
    pub fn finish(self, last_words: impl FnOnce() + Send + 'static) {
        let (done, waiting) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || {
            drop(self.0);
            last_words();
            drop(done);
        });
        let _ = waiting.recv_timeout(LAST_WORDS_DEADLINE);
    }
}

fn install(log: &config::Log, writer: BoxMakeWriter) {
    let is_terminal = std::io::stderr().is_terminal();
    let layer = fmt::layer().with_writer(writer).with_target(false);
    let layer = if log.json.unwrap_or(!is_terminal) {
        layer.json().flatten_event(true).boxed()
    } else {
        layer.with_ansi(is_terminal).boxed()
    };
    // The libraries stay silent at every level: they log frames, statements and passwords.
    tracing_subscriber::registry().with(Targets::new().with_target("outbox_relay", log.level)).with(layer).init();
}
