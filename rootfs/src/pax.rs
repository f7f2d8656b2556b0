//! The pax records of a tar member.
//!
//! The `tar` crate splits records at newlines, which binary values such as file capabilities may hold, and
//! does not hand out their raw bytes. So the headers are copied as it reads them, and split here by length.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Read};

use crate::tree::Time;

const TAR_BLOCK_BYTES: usize = 512;
/// For all the headers of one member, which are held in memory.
const MAX_HEADER_BYTES: usize = 1 << 20;

pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// Wraps a tar stream, and keeps a copy of each member's headers as the `tar` crate reads them.
pub struct HeaderRecorder<R> {
    stream: RefCell<R>,
    copy: RefCell<Option<Vec<u8>>>,
    needs_end_marker: bool,
}

impl<R: Read> HeaderRecorder<R> {
    pub fn new(stream: R, needs_end_marker: bool) -> Self {
        Self { stream: RefCell::new(stream), copy: RefCell::new(None), needs_end_marker }
    }

    /// Adds its records to the member that `next` reads. The previous member must have been read to its end.
    pub fn next_member<T>(
        &self,
        next: impl FnOnce() -> Option<io::Result<T>>,
    ) -> io::Result<Option<(T, Records)>> {
        self.copy.replace(Some(Vec::new()));
        let member = next();
        let copy = self.copy.take().unwrap_or_default();
        let previous_padding = copy.len() % TAR_BLOCK_BYTES;
        let headers = &copy[previous_padding..];
        match member.transpose()? {
            Some(member) => Ok(Some((member, records_in(headers)?))),
            // The crate does not tell a stream that stops between members from one that ends as it should.
            None if headers.is_empty() => Err(io::Error::other("it stops before its end marker")),
            None => Ok(None),
        }
    }
}

impl<R: Read> Read for &HeaderRecorder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = self.stream.borrow_mut().read(buffer)?;
        if let Some(copy) = self.copy.borrow_mut().as_mut() {
            if count == 0 && !self.needs_end_marker {
                buffer.fill(0);
                count = buffer.len();
            }
            if copy.len() + count > MAX_HEADER_BYTES {
                return Err(io::Error::other("a member has more than 1 MiB of headers"));
            }
            copy.extend_from_slice(&buffer[..count]);
        }
        Ok(count)
    }
}

fn records_in(headers: &[u8]) -> io::Result<Records> {
    for entry in tar::Archive::new(headers).entries()?.raw(true) {
        let mut entry = entry?;
        match entry.header().entry_type() {
            tar::EntryType::XHeader => {
                let mut text = Vec::new();
                entry.read_to_end(&mut text)?;
                return split(&text).ok_or_else(|| io::Error::other("a pax record is malformed"));
            }
            tar::EntryType::GNULongName | tar::EntryType::GNULongLink => {}
            _ => break,
        }
    }
    Ok(Records::new())
}

/// Each record is `LENGTH KEY=VALUE\n`, and the length counts all of that.
fn split(mut text: &[u8]) -> Option<Records> {
    let mut records = Records::new();
    while !text.is_empty() {
        let space = text.iter().position(|&byte| byte == b' ')?;
        let (record, rest) = text.split_at_checked(number(&text[..space])?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records.insert(pair[..equals].to_vec(), pair[equals + 1..].to_vec());
        text = rest;
    }
    Some(records)
}

pub fn number<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Reads decimal seconds, such as `-1.5`.
pub fn time(text: &[u8]) -> Option<Time> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let seconds: i64 = whole.parse().ok()?;
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    if whole.starts_with('-') && nanoseconds > 0 {
        return Some(Time { seconds: seconds.checked_sub(1)?, nanoseconds: 1_000_000_000 - nanoseconds });
    }
    Some(Time { seconds, nanoseconds })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_their_fraction_and_sign() {
        let read = |text: &str| time(text.as_bytes()).map(|time| (time.seconds, time.nanoseconds));
        assert_eq!(read("12"), Some((12, 0)));
        assert_eq!(read("12.05"), Some((12, 50_000_000)));
        assert_eq!(read("12.1234567891"), Some((12, 123_456_789)));
        assert_eq!(read("-0.25"), Some((-1, 750_000_000)));
        assert_eq!(read("12.+5"), None);
    }

    #[test]
    fn records_are_split_by_length() {
        let records = split(b"9 a=1\n=2\n5 b=\n").unwrap();
        assert_eq!(records, Records::from([(b"a".into(), b"1\n=2".into()), (b"b".into(), Vec::new())]));
        for malformed in ["0 a=1\n", "7 a=1\n", "5 a=1\n", "6 a 1\n", "a=1\n"] {
            assert_eq!(split(malformed.as_bytes()), None, "{malformed:?}");
        }
    }
}
