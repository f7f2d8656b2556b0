//! The server's own log: a line of JSON on stderr for each event. Only one thread ever waits for its reader.
//!
//! The message of one of this crate's `tracing` events is the line's `event`, and its fields are the other keys.

mod queue;

use std::fmt::Debug;
use std::io::{self, Write};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use prometheus_client::metrics::counter::Counter;
pub use queue::Queue;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::stderr;
use serde_json::{Map, Value};
use thawbox_audit::json::to_line;
use thawbox_supervisor::diagnostics;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

/// The target of the server's own events. Any other event is logged as a `diagnostic`, if `THAWBOX_LOG` lets it through.
pub const TARGET: &str = "thawbox_server";
/// How many bytes of lines may wait for the reader.
const QUEUE_BYTES: usize = 4 << 20;
/// How many of those may be waiting when a line of the level `info` is added. The rest is for warnings and errors.
const INFO_BYTES: usize = 3 << 20;
/// How long a process that is about to exit waits for the reader.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

static QUEUE: LazyLock<Arc<Queue>> = LazyLock::new(|| {
    let report = |count: u64| {
        format_line(Level::WARN, "lines_dropped", Map::from_iter([("count".into(), count.into())]))
    };
    Queue::spawn(Stderr, report)
});

/// Waits for the lines that are still queued when it is dropped.
pub struct FlushGuard(());

/// Sends `tracing` events and panics to the log. Keep the guard until the process is about to exit.
pub fn start() -> FlushGuard {
    let filter = diagnostics::filter().with_target(TARGET, Level::INFO);
    tracing_subscriber::registry().with(filter).with(JsonLines).init();
    std::panic::set_hook(Box::new(|panic| tracing::error!(error = %panic, "panic")));
    FlushGuard(())
}

impl Drop for FlushGuard {
    fn drop(&mut self) {
        QUEUE.flush(FLUSH_TIMEOUT);
    }
}

struct JsonLines;

impl<S: Subscriber> Layer<S> for JsonLines {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let Fields(mut fields) = Fields::of(event);
        let level = *event.metadata().level();
        let name =
            if event.metadata().target().starts_with(TARGET) { fields.remove("message") } else { None };
        if let Some(text) = fields.remove("text") {
            fields.insert("message".into(), text);
        }
        let line = format_line(level, name.as_ref().and_then(Value::as_str).unwrap_or("diagnostic"), fields);
        QUEUE.push(line, if level <= Level::WARN { QUEUE_BYTES } else { INFO_BYTES });
    }
}

/// `tracing` keeps the name `message` for itself, so the field `text` stands for the key of that name.
struct Fields(Map<String, Value>);

impl Fields {
    fn of(event: &Event) -> Self {
        let mut fields = Self(Map::new());
        event.record(&mut fields);
        fields
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }
}

/// Counts a line that the caller leaves out.
pub(crate) fn skip() {
    QUEUE.count_dropped();
}

/// The number of all lines that were dropped.
pub(crate) fn dropped_lines() -> Counter {
    QUEUE.dropped.clone()
}

fn format_line(level: Level, event: &str, fields: Map<String, Value>) -> String {
    let level = level.as_str().to_lowercase();
    let time = humantime::format_rfc3339_millis(SystemTime::now());
    let mut line = format!(r#"{{"time":"{time}","level":"{level}","event":{}"#, to_line(&event));
    for (key, value) in &fields {
        line += &format!(",{}:{}", to_line(key), to_line(value));
    }
    line + "}\n"
}

/// Waits for room even if the parent process has left stderr non-blocking, so that no line is cut short.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::io::write(stderr(), bytes) {
                Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stderr(), PollFlags::OUT)], None)?,
                result => return Ok(result?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
