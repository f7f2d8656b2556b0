//! What the host and the guest agent agree on about volumes.

use serde::{Deserialize, Serialize};

use super::common::Bytes;

/// What an agent sends after [`Change::Listing`](crate::agent::Change::Listing).
///
/// First comes a `Path` for each file or link that the guest may have made, changed or removed, and then `End`.
/// The host may then send lists of those paths, as `Vec<Bytes>`, until it hangs up. Each list is answered with two
/// versions of each path, the original and then the guest's, and with `End`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// A path, relative to the volume. It may come twice.
    Path(Bytes),
    /// A version: no file or link.
    Absent,
    /// A version: a regular file. `size` bytes follow this message, unframed.
    File {
        /// Whether its owner may run it.
        executable: bool,
        /// Its length.
        size: u64,
    },
    /// A version: a symbolic link to this target.
    Link(Bytes),
    /// An original that was not kept. The volume still has it if its file has this stamp.
    Stamp(Stamp),
    /// An original that is lost: the host had changed the file, and the guest replaced it without reading it.
    Unknown,
    /// The agent gave up, for this reason.
    Failed(String),
    /// That was all.
    End,
}

/// Tells one version of a file from another without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// Its length.
    pub size: u64,
    /// Its mtime, in nanoseconds since the Unix epoch.
    pub modified: i64,
    /// Its ctime, likewise.
    pub changed: i64,
}

impl Stamp {
    /// Takes each time as seconds and nanoseconds.
    pub fn new(size: u64, modified: (i64, u64), changed: (i64, u64)) -> Self {
        let [modified, changed] = [modified, changed].map(|(seconds, nanoseconds)| {
            seconds.saturating_mul(1_000_000_000).saturating_add_unsigned(nanoseconds)
        });
        Self { size, modified, changed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::Change;

    #[test]
    fn reports_keep_their_encoding() {
        assert_eq!(postcard::to_stdvec(&Change::Listing).unwrap(), [5]);
        let reports = [
            Report::Path(b"p".to_vec().into()),
            Report::Absent,
            Report::File { executable: true, size: 9 },
            Report::Link(b"l".to_vec().into()),
            Report::Stamp(Stamp::new(1, (0, 2), (0, 3))),
            Report::Unknown,
            Report::Failed("f".into()),
            Report::End,
        ];
        let encoded = b"\0\x01p\x01\x02\x01\x09\x03\x01l\x04\x01\x04\x06\x05\x06\x01f\x07";
        assert_eq!(postcard::to_stdvec(&reports).unwrap(), encoded);
    }
}
