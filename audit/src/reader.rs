//! Reads a log, which may still be growing, and checks its chain.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use thawbox_store::IoContext;

use crate::line::MAX_LINE;
use crate::{CREATE, Error, FORMAT, Head};

/// A log that is open for reading.
pub struct Reader {
    id: String,
    path: PathBuf,
    file: BufReader<File>,
    /// What has arrived of the next line.
    partial: Vec<u8>,
}

/// A chain that is whole as far as it goes.
pub struct Verified {
    /// Its end.
    pub head: Head,
    /// The event of its last record.
    pub last_event: String,
    /// Whether part of a line follows it.
    pub is_torn: bool,
}

impl Reader {
    pub(crate) fn open(id: &str, path: PathBuf) -> Result<Self, Error> {
        let file = BufReader::new(File::open(&path).doing("open", &path)?);
        Ok(Self { id: id.into(), path, file, partial: Vec::new() })
    }

    /// The next whole line, without its line break, unless there is none yet. It may be anything.
    pub fn next_line(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let room = MAX_LINE - self.partial.len() as u64;
        self.file.by_ref().take(room).read_until(b'\n', &mut self.partial).doing("read", &self.path)?;
        let is_whole =
            self.partial.pop_if(|byte| *byte == b'\n').is_some() || self.partial.len() as u64 == MAX_LINE;
        Ok(is_whole.then(|| std::mem::take(&mut self.partial)))
    }

    /// Checks every record, and that `known` is one of them.
    pub fn verify(mut self, known: Option<&Head>) -> Result<Verified, Error> {
        let (mut head, mut last_event) = (Head::new(&self.id), String::new());
        let broken = |line, problem: &str| Error::Broken { line, problem: problem.into() };
        while let Some(line) = self.next_line()? {
            let number = head.seq + 1;
            let line = String::from_utf8(line).map_err(|_| broken(number, "is not a record"))?;
            let record = head.follow(&line).map_err(|problem| broken(number, &problem))?;
            match record.details.get("format").and_then(|format| format.as_u64()) {
                Some(format) if record.event == CREATE && format > FORMAT.into() => {
                    return Err(Error::Format(format));
                }
                _ if known.is_some_and(|known| known.seq == head.seq && *known != head) => {
                    return Err(broken(number, "is not the one that the supervisor wrote"));
                }
                _ => last_event = record.event,
            }
        }
        if head.seq < known.map_or(1, |known| known.seq) {
            return Err(broken(head.seq + 1, "is missing: records were removed from the end"));
        }
        Ok(Verified { head, last_event, is_torn: !self.partial.is_empty() })
    }
}
