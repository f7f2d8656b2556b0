//! Appends to a log.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use thawbox_store::IoContext;

use crate::line::MAX_LINE;
use crate::{END, Error, GAP, Head, PAUSE, Record, Redactor, Source, TORN};

/// Work that is under way when a log fills up or fails may add this much. Records beyond it are only counted.
const OVERFLOW_BYTES: u64 = 4 << 20;
/// At least this much disk space is kept allocated past the end of a log that [reserves](Log::reserve_space) any.
const RESERVE: u64 = 256 << 10;

/// A log that is open for writing. A record that cannot be written is kept, and written with the next.
pub struct Log {
    file: File,
    path: PathBuf,
    head: Head,
    /// The size of the file and the backlog together.
    size: u64,
    max_size: u64,
    /// The offset up to which disk space is allocated, once any is being reserved.
    reserved: Option<u64>,
    /// Lines that have not reached the file yet.
    backlog: Vec<u8>,
    /// How many records have been dropped since the last one that was kept.
    lost: u64,
    is_closed: bool,
    /// Removes secrets from each record.
    pub redactor: Redactor,
}

impl Log {
    /// Continues the chain after the last record in `file`, of which it reads only the end. It adds a gap if a torn
    /// line follows that record, or if `expects_pause` and the record is not a pause.
    pub(crate) fn open(
        file: File,
        path: PathBuf,
        id: &str,
        max_size: u64,
        expects_pause: bool,
    ) -> Result<Self, Error> {
        let size = file.metadata().io_context("inspect", &path)?.len();
        let Tail { last, mut rest, is_within_line } = Tail::read(&file, size).io_context("read", &path)?;
        let has_gap =
            last.as_ref().is_some_and(|last| !rest.is_empty() || expects_pause && last.event != PAUSE);
        let (head, is_closed) = match last {
            Some(Record { seq, hash, event, .. }) => (Head { seq, hash }, event == END),
            None => (Head::new(id), false),
        };
        let backlog = if is_within_line { vec![b'\n'] } else { Vec::new() };
        let mut log = Self {
            file,
            path,
            head,
            size: size + backlog.len() as u64,
            max_size,
            reserved: None,
            backlog,
            lost: 0,
            is_closed,
            redactor: Redactor::default(),
        };
        if has_gap {
            let torn = (!rest.is_empty()).then(|| {
                rest.extend(&log.backlog);
                hex::encode(Sha256::digest(rest))
            });
            log.write(Source::Supervisor, GAP, json!({ TORN: torn }));
        }
        Ok(log)
    }

    /// Adds a record, and returns its number. `details` is an object, whose empty members are left out.
    /// Nothing follows an end, and after a pause the log has to be opened again.
    pub fn write(&mut self, source: Source, event: &str, details: Value) -> u64 {
        if self.is_closed {
            return self.head.seq;
        }
        self.is_closed = [PAUSE, END].contains(&event);
        if !self.accepts_records() && !self.is_closed {
            self.lost += 1;
            return 0;
        }
        if let lost @ 1.. = std::mem::take(&mut self.lost) {
            self.append(Source::Supervisor, GAP, json!({ "lost": lost }));
        }
        self.append(source, event, details);
        if let Err(error) = self.flush() {
            if self.is_closed {
                tracing::warn!(%error, path = ?self.path, "the audit log's last records are lost");
            } else {
                // The records stay in the backlog, and `check` reports the failure.
                tracing::debug!(%error, path = ?self.path, "cannot write the audit log");
            }
        }
        // A paused sandbox survives a power cut, and so should its log.
        if event == PAUSE
            && let Err(error) = self.file.sync_data()
        {
            tracing::warn!(%error, path = ?self.path, "cannot sync the audit log");
        }
        if self.is_closed
            && let Err(error) = self.release_space()
        {
            tracing::debug!(%error, path = ?self.path, "cannot free the audit log's reserved space");
        }
        self.head.seq
    }

    /// As [`Self::write`], for a record that anybody can cause. Once the log has half of its largest size, such
    /// records are only counted in a gap, so that the other half is left for the sandbox's own work.
    pub fn write_or_count(&mut self, source: Source, event: &str, details: Value) {
        if self.size < self.max_size / 2 {
            self.write(source, event, details);
        } else {
            self.lost += 1;
        }
    }

    /// Keeps disk space allocated past the log's end from now on. When the disk fills up, [`Self::check`] then
    /// fails while there is still room for the records of the work that is under way, and for the last one.
    pub fn reserve_space(&mut self) {
        self.reserved.get_or_insert(0);
    }

    fn extend_reserve(&mut self) -> io::Result<()> {
        if !self.is_closed && self.reserved.is_some_and(|reserved| reserved < self.size + RESERVE) {
            match fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.size, 2 * RESERVE) {
                Err(error @ (Errno::NOSPC | Errno::DQUOT)) => return Err(error.into()),
                // Not every file system can allocate ahead.
                _ => self.reserved = Some(self.size + 2 * RESERVE),
            }
        }
        Ok(())
    }

    /// Frees the space past the end, which a writer that was killed may have reserved too.
    fn release_space(&self) -> io::Result<()> {
        let file = self.file.metadata()?;
        if file.blocks() * 512 > file.len().next_multiple_of(file.blksize().max(1)) {
            self.file.set_len(file.len())?;
        }
        Ok(())
    }

    fn append(&mut self, source: Source, event: &str, details: Value) {
        let details = if let Value::Object(details) = self.clean(details) { details } else { Map::new() };
        let line = self.head.append(source, event, details);
        self.size += line.len() as u64;
        self.backlog.extend(line.bytes());
    }

    fn clean(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.redactor.hide_configured(text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.clean(item)).collect(),
            Value::Object(members) => {
                let members = members.into_iter().map(|(key, member)| (key, self.clean(member)));
                members.filter(|(_, member)| !is_empty(member)).collect()
            }
            other => other,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.backlog.is_empty() {
            match self.file.write(&self.backlog)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => drop(self.backlog.drain(..written)),
            }
        }
        Ok(())
    }

    /// Fails unless all records have been written, and there is room for more.
    pub fn check(&mut self) -> Result<(), Error> {
        self.flush().and_then(|()| self.extend_reserve()).io_context("write", &self.path)?;
        if self.file.metadata().io_context("inspect", &self.path)?.nlink() == 0 {
            return Err(Error::Removed);
        }
        if self.size >= self.max_size { Err(Error::Full(self.max_size)) } else { Ok(()) }
    }

    /// Whether another record would be kept, even if [`Self::check`] fails.
    pub fn accepts_records(&self) -> bool {
        self.size < self.max_size.saturating_add(OVERFLOW_BYTES)
            && (self.backlog.len() as u64) < OVERFLOW_BYTES
    }

    /// Whether it has no record yet.
    pub fn is_empty(&self) -> bool {
        self.head.seq == 0
    }

    /// The end of the chain, unless some records have not reached the file yet.
    pub fn head(&self) -> Option<Head> {
        self.backlog.is_empty().then(|| self.head.clone())
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        _ => false,
    }
}

/// The end of a log's file.
#[derive(Default)]
struct Tail {
    /// The last whole record.
    last: Option<Record>,
    /// What follows that record's line.
    rest: Vec<u8>,
    is_within_line: bool,
}

impl Tail {
    fn read(file: &File, size: u64) -> io::Result<Self> {
        let mut is_within_line = false;
        for length in [4 << 10, 2 * MAX_LINE].map(|length| size.min(length)) {
            let mut bytes = vec![0; length as usize];
            file.read_exact_at(&mut bytes, size - length)?;
            is_within_line = bytes.last().is_some_and(|byte| *byte != b'\n');
            let mut end = bytes.len();
            for line in bytes.split_inclusive(|byte| *byte == b'\n').rev() {
                if let Ok(record) = serde_json::from_slice(line) {
                    return Ok(Self { last: Some(record), rest: bytes[end..].to_vec(), is_within_line });
                }
                end -= line.len();
            }
        }
        Ok(Self { is_within_line, ..Self::default() })
    }
}
