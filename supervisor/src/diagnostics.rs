//! The diagnostic log of a supervisor and its monitor: `logs/ID.log` in the home folder.
//!
//! It has warnings and errors, or the levels and targets that `THAWBOX_LOG` names. The file is made with its first line.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;

use thawbox_protocol::lock;
use thawbox_state::Home;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// A log of this size becomes `ID.log.old`.
const MAX_BYTES: u64 = 1 << 20;

/// The log of the sandbox that this process has started last.
static PATH: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Sends this process's `tracing` events to the log of the sandbox that it supervises. Until it has one, they go
/// to `logs/thawbox.log`. A program that uses the library installs a subscriber of its own instead.
pub fn install() {
    if let Ok(home) = thawbox_store::home_folder() {
        attach(&Home::new(&home), "thawbox");
    }
    let layer = tracing_subscriber::fmt::layer().with_writer(|| Writer).log_internal_errors(false);
    tracing_subscriber::registry().with(filter()).with(layer).init();
}

/// Sends them to stderr, for a process whose stderr is a log.
pub fn install_on_stderr() {
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(filter()).with(layer).init();
}

/// The events that `THAWBOX_LOG` asks for, such as `debug` or `warn,monitor=debug`.
pub fn filter() -> Targets {
    let wanted = std::env::var("THAWBOX_LOG").ok().and_then(|text| text.parse().ok());
    wanted.unwrap_or_else(|| Targets::new().with_default(Level::WARN))
}

pub(crate) fn attach(home: &Home, id: &str) {
    *lock(&PATH) = Some(home.diagnostic_logs().join(format!("{id}.log")));
}

struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let slot = lock(&PATH);
        let Some(path) = &*slot else { return Ok(line.len()) };
        thawbox_store::create_private(path.parent().unwrap_or(path)).map_err(io::Error::other)?;
        if path.metadata().is_ok_and(|file| file.len() >= MAX_BYTES) {
            fs::rename(path, path.with_extension("log.old"))?;
        }
        File::options().append(true).create(true).open(path)?.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
