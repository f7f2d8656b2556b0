//! Appends to a log.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use serde_json::{Map, Value, json};
use thawbox_store::IoContext;

use crate::line::MAX_LINE;
use crate::{END, Error, Head, PAUSE, Record, Redactor, Source};

/// Work that is under way when a log fills up or fails may add this much. Records beyond it are only counted.
const GRACE: u64 = 4 << 20;

/// A log that is open for writing. A record that cannot be written is kept, and written with the next.
pub struct Log {
    file: File,
    path: PathBuf,
    head: Head,
    /// Of the file and the backlog together.
    size: u64,
    max_size: u64,
    backlog: Vec<u8>,
    lost: u64,
    is_closed: bool,
    /// What it leaves out.
    pub redactor: Redactor,
}

impl Log {
    /// Carries on after the last record that `file` has.
    pub(crate) fn open(file: File, path: PathBuf, id: &str, max_size: u64) -> Result<Self, Error> {
        let size = file.metadata().doing("inspect", &path)?.len();
        let (last, is_torn) = last_record(&file, size).doing("read", &path)?;
        let (head, is_closed) = match last {
            Some(Record { seq, hash, event, .. }) => (Head { seq, hash }, event == END),
            None => (Head::new(id), false),
        };
        let backlog = Vec::from_iter(is_torn.then_some(b'\n'));
        Ok(Self {
            file,
            path,
            head,
            size,
            max_size,
            backlog,
            lost: 0,
            is_closed,
            redactor: Redactor::default(),
        })
    }

    /// Adds a record, and returns its number. `details` is an object, whose empty members are left out.
    /// Nothing follows an end, and after a pause the log has to be opened again.
    pub fn write(&mut self, source: Source, event: &str, details: Value) -> u64 {
        if self.is_closed {
            return self.head.seq;
        }
        self.is_closed = [PAUSE, END].contains(&event);
        if !self.has_grace() && !self.is_closed {
            self.lost += 1;
            return 0;
        }
        if let lost @ 1.. = std::mem::take(&mut self.lost) {
            self.append(Source::Supervisor, "gap", json!({ "lost": lost }));
        }
        self.append(source, event, details);
        // `check` tells of a failure.
        let _ = self.flush();
        self.head.seq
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
        self.flush().doing("write", &self.path)?;
        if self.file.metadata().doing("inspect", &self.path)?.nlink() == 0 {
            return Err(Error::Removed);
        }
        if self.size >= self.max_size { Err(Error::Full(self.max_size)) } else { Ok(()) }
    }

    /// Whether another record would be kept, even if [`Self::check`] fails.
    pub fn has_grace(&self) -> bool {
        self.size < self.max_size.saturating_add(GRACE) && (self.backlog.len() as u64) < GRACE
    }

    /// Whether it has no record yet.
    pub fn is_empty(&self) -> bool {
        self.head.seq == 0
    }

    /// The end of the chain, if all of that is in the file.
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

/// The last whole record, and whether the file ends within a line.
fn last_record(file: &File, size: u64) -> io::Result<(Option<Record>, bool)> {
    let mut is_torn = false;
    for length in [4 << 10, 2 * MAX_LINE].map(|length| size.min(length)) {
        let mut tail = vec![0; length as usize];
        file.read_exact_at(&mut tail, size - length)?;
        is_torn = tail.last().is_some_and(|byte| *byte != b'\n');
        if let Some(record) =
            tail.rsplit(|byte| *byte == b'\n').find_map(|line| serde_json::from_slice(line).ok())
        {
            return Ok((Some(record), is_torn));
        }
    }
    Ok((None, is_torn))
}
