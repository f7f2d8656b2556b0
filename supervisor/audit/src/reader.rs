//! Reads a log, which may still be growing, forwards or backwards from any point, and checks its chain.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use thawbox_store::IoContext;

use crate::line::{MAX_LINE, NO_RECORD};
use crate::{CREATE, Error, FORMAT, GAP, Head, Record, TORN};

/// The size of the first read in a search backwards for a line's start. Most records fit.
const FIRST_BACKWARD_READ: u64 = 1 << 10;

/// A log that is open for reading. Its position is between two lines, and is at first the start of the log.
pub struct Reader {
    id: String,
    path: PathBuf,
    file: BufReader<File>,
    /// What has arrived of the next line.
    partial: Vec<u8>,
}

/// The result of verifying a chain that is intact up to its last record.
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
        let file = BufReader::new(File::open(&path).io_context("open", &path)?);
        Ok(Self { id: id.into(), path, file, partial: Vec::new() })
    }

    /// The next whole line, without its line break, unless there is none yet. It may be anything.
    pub fn next_line(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let room = MAX_LINE - self.partial.len() as u64;
        self.file.by_ref().take(room).read_until(b'\n', &mut self.partial).io_context("read", &self.path)?;
        let is_whole =
            self.partial.pop_if(|byte| *byte == b'\n').is_some() || self.partial.len() as u64 == MAX_LINE;
        Ok(is_whole.then(|| std::mem::take(&mut self.partial)))
    }

    /// The line before the position, without its line break. The position moves back to the start of that line.
    pub fn previous_line(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let end = self.position()?;
        if end == 0 {
            return Ok(None);
        }
        let mut line = self.line_ending_at(end)?;
        self.seek(end - line.len() as u64)?;
        line.pop_if(|byte| *byte == b'\n');
        Ok(Some(line))
    }

    /// Moves to where `count` whole lines are left, or to the start if there are fewer. It reads only those lines.
    pub fn seek_to_last(&mut self, count: u64) -> Result<(), Error> {
        self.seek(self.end_of_whole_lines()?)?;
        for _ in 0..count {
            if self.previous_line()?.is_none() {
                break;
            }
        }
        Ok(())
    }

    /// Moves past the records from before `time`, by binary search. If the host's clock was set back across `time`,
    /// it finds one of the places where the log reaches that time.
    pub fn seek_to_time(&mut self, time: SystemTime) -> Result<(), Error> {
        // Both are starts of lines. The records before `low` are earlier than `time`, and those from `high` on are not.
        let mut low = 0;
        let mut high = self.end_of_whole_lines()?;
        while low < high {
            let middle = low.midpoint(high) + 1;
            let start = low.max(middle - self.line_ending_at(middle)?.len() as u64);
            self.seek(start)?;
            match self.next_time(high)? {
                Some(found) if found < time => low = self.position()?,
                _ => high = start,
            }
        }
        self.seek(low)
    }

    /// The time of the next record that starts before `limit`. Torn lines are skipped.
    fn next_time(&mut self, limit: u64) -> Result<Option<SystemTime>, Error> {
        while self.position()? < limit
            && let Some(line) = self.next_line()?
        {
            if let Ok(record) = serde_json::from_slice::<Record>(&line)
                && let Ok(time) = humantime::parse_rfc3339(&record.time)
            {
                return Ok(Some(time));
            }
        }
        Ok(None)
    }

    /// The file's length, less a last line that is torn or still being written.
    fn end_of_whole_lines(&self) -> Result<u64, Error> {
        let size = self.file.get_ref().metadata().io_context("inspect", &self.path)?.len();
        let last = self.line_ending_at(size)?;
        Ok(if last.ends_with(b"\n") { size } else { size - last.len() as u64 })
    }

    /// The bytes up to the offset `end`, from the start of the line that the last of them is in. At most [`MAX_LINE`].
    fn line_ending_at(&self, end: u64) -> Result<Vec<u8>, Error> {
        let limit = end.min(MAX_LINE);
        let mut length = limit.min(FIRST_BACKWARD_READ);
        loop {
            let mut bytes = vec![0; length as usize];
            self.file.get_ref().read_exact_at(&mut bytes, end - length).io_context("read", &self.path)?;
            let text = bytes.strip_suffix(b"\n").unwrap_or(&bytes);
            match text.iter().rposition(|byte| *byte == b'\n') {
                Some(index) => return Ok(bytes.split_off(index + 1)),
                None if length == limit => return Ok(bytes),
                None => length = limit.min(4 * length),
            }
        }
    }

    fn position(&mut self) -> Result<u64, Error> {
        Ok(self.file.stream_position().io_context("read", &self.path)? - self.partial.len() as u64)
    }

    fn seek(&mut self, offset: u64) -> Result<(), Error> {
        self.partial.clear();
        self.file.seek(SeekFrom::Start(offset)).io_context("read", &self.path)?;
        Ok(())
    }

    /// Checks every record from the start, and that `known` is one of them. A line that is not a record must be
    /// covered by the hash in the gap that follows it.
    pub fn verify(mut self, known: Option<&Head>) -> Result<Verified, Error> {
        self.seek(0)?;
        let mut head = Head::new(&self.id);
        let mut last_event = String::new();
        let broken = |line, problem: &str| Error::Broken { line, problem: problem.into() };
        let mut number = 0;
        // For a run of lines that are not records: the number of the first, and their digest.
        let mut torn: Option<(u64, Sha256)> = None;
        while let Some(line) = self.next_line()? {
            number += 1;
            let advanced =
                str::from_utf8(&line).map_err(|_| NO_RECORD.into()).and_then(|line| head.advance(line));
            if advanced.is_err() && serde_json::from_slice::<Record>(&line).is_err() {
                let (_, digest) = torn.get_or_insert_with(|| (number, Sha256::new()));
                digest.update(line);
                digest.update("\n");
                continue;
            }
            if let Some((first, digest)) = torn.take() {
                let gap = advanced.as_ref().ok().filter(|record| record.event == GAP);
                if gap.and_then(|gap| gap.details.get(TORN)?.as_str())
                    != Some(&hex::encode(digest.finalize()))
                {
                    return Err(broken(first, NO_RECORD));
                }
            }
            let record = advanced.map_err(|problem| broken(number, &problem))?;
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
        if let Some((first, _)) = torn {
            return Err(broken(first, NO_RECORD));
        }
        if head.seq < known.map_or(1, |known| known.seq) {
            return Err(broken(number + 1, "is missing: records were removed from the end"));
        }
        Ok(Verified { head, last_event, is_torn: !self.partial.is_empty() })
    }
}
