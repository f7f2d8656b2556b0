//! What a build tells its user.

use std::collections::VecDeque;
use std::fmt::{self, Display};

use thawbox_api::Error;

use crate::Place;

/// A longer line is passed on in pieces.
const MAX_LINE: usize = 8 << 10;
const TAIL_LINES: usize = 10;
const MASK: &[u8] = b"****";

/// A line of a build's log.
#[derive(Clone, Copy)]
pub enum Line<'a> {
    /// A step begins.
    Step(&'a str),
    /// The builder says something about it.
    Note(&'a str),
    /// Its command has written this, which may hold anything.
    Output(&'a str),
}

/// Gets each line as it comes.
pub type Log<'a> = &'a (dyn Fn(Place, Line) + Send + Sync);

/// Why a build has failed.
#[derive(Debug)]
pub struct Failure {
    /// Where.
    pub place: Place,
    /// What went wrong.
    pub cause: Box<Error>,
    /// The last lines that the command wrote.
    pub output: Vec<String>,
    /// What the network rules blocked meanwhile, each as a rule that would allow it.
    pub blocked: Vec<String>,
}

impl Failure {
    pub(crate) fn new(place: Place, cause: Error) -> Self {
        Self { place, cause: cause.into(), output: Vec::new(), blocked: Vec::new() }
    }

    pub(crate) fn without_place(&self) -> String {
        if self.blocked.is_empty() {
            return self.cause.to_string();
        }
        let flags = Vec::from_iter(self.blocked.iter().map(|rule| format!("--allow {rule}")));
        format!("{}; the network rules blocked it, and `{}` would allow that", self.cause, flags.join(" "))
    }
}

impl Display for Failure {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{}: {}", self.place, self.without_place())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match *failure.cause {
            Error::Invalid(_) | Error::NotFound(..) => Self::Invalid(failure.to_string()),
            Error::Guest(_) | Error::ProgramNotFound(_) | Error::NotExecutable(_) => {
                Self::Guest(failure.to_string())
            }
            _ => Self::Host(failure.to_string().into()),
        }
    }
}

/// Cuts a command's output into lines, and masks the secrets in them.
pub(crate) struct Lines<'a> {
    /// The lines of the secrets, longest first.
    secrets: Vec<&'a [u8]>,
    /// Of stdout and of stderr.
    unfinished: [Vec<u8>; 2],
    pub tail: VecDeque<String>,
}

impl<'a> Lines<'a> {
    pub fn new(secrets: impl Iterator<Item = &'a [u8]>) -> Self {
        let lines =
            secrets.flat_map(|secret| secret.split(|byte| b"\r\n".contains(byte))).map(<[u8]>::trim_ascii);
        let mut secrets = Vec::from_iter(lines.filter(|line| !line.is_empty()));
        secrets.sort_by_key(|line| usize::MAX - line.len());
        Self { secrets, unfinished: Default::default(), tail: VecDeque::new() }
    }

    /// Returns the lines that `bytes` complete.
    pub fn push(&mut self, stream: usize, bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        let longest = self.secrets.first().map_or(0, |secret| secret.len());
        for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
            self.unfinished[stream].extend(piece);
            let length = self.unfinished[stream].len();
            if piece.ends_with(b"\n") || piece.ends_with(b"\r") {
                lines.extend(self.take(stream, length));
            } else if length > MAX_LINE + longest {
                // The rest could be the beginning of a secret.
                lines.extend(self.take(stream, length - longest));
            }
        }
        lines
    }

    /// Returns the lines that have no end.
    pub fn finish(&mut self) -> Vec<String> {
        (0..2).filter_map(|stream| self.take(stream, self.unfinished[stream].len())).collect()
    }

    /// Takes `count` bytes, and the rest of a secret that begins among them.
    fn take(&mut self, stream: usize, count: usize) -> Option<String> {
        let bytes = &mut self.unfinished[stream];
        let mut masked = Vec::new();
        let mut done = 0;
        while done < count {
            let secret = self.secrets.iter().find(|secret| bytes[done..].starts_with(secret));
            masked.extend(secret.map_or(&bytes[done..=done], |_| MASK));
            done += secret.map_or(1, |secret| secret.len());
        }
        bytes.drain(..done);
        let line = String::from_utf8_lossy(masked.trim_ascii_end()).into_owned();
        if line.is_empty() {
            return None;
        }
        if self.tail.len() == TAIL_LINES {
            self.tail.pop_front();
        }
        self.tail.push_back(line.clone());
        Some(line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_however_the_output_is_cut() {
        let mut lines = Lines::new([&b"hunter2\nsecond line\n"[..]].into_iter());
        let text = format!("a hunter2 b\r\n{}second line", "xhunter2".repeat(3000));
        let mut all = Vec::from_iter(text.as_bytes().chunks(3).flat_map(|piece| lines.push(0, piece)));
        all.extend(lines.finish());
        assert_eq!(all[0], "a **** b");
        assert!(all.len() > 3 && all[1..].concat() == "x****".repeat(3000) + "****");
    }
}
