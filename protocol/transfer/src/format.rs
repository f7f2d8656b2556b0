//! The stream: a [`VERSION`], then one tree, each part in a message of its own.
//!
//! ```text
//! tree = File Data* End | Folder (tree | Link | Skipped)* End
//! ```
//!
//! `Failed` can take the place of any record, and is then the last. Saved snapshots hold agents that speak
//! this format, so it only grows: add variants at the end of [`Record`], and change nothing else.

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

pub(crate) const VERSION: u16 = 1;
/// How deep folders may nest. Each level holds a descriptor open at both ends.
pub(crate) const MAX_DEPTH: usize = 256;

#[derive(Serialize, Deserialize)]
pub(crate) enum Record<'a> {
    File {
        name: &'a Bytes,
        attributes: Attributes,
    },
    /// At the top, an empty name stands for "the contents of".
    Folder {
        name: &'a Bytes,
        attributes: Attributes,
    },
    Link {
        name: &'a Bytes,
        attributes: Attributes,
        target: &'a Bytes,
    },
    /// A socket, device or FIFO.
    Skipped {
        name: &'a Bytes,
    },
    Data(&'a Bytes),
    End,
    Failed(&'a str),
}

/// The most that [`data_header`] returns.
pub(crate) const MAX_DATA_HEADER: usize = 16;

/// What precedes the `length` bytes of a [`Record::Data`] in its message, so that they need not be encoded.
pub(crate) fn data_header(length: usize) -> Vec<u8> {
    const VARIANT: u32 = 4;
    let fields = postcard::to_stdvec(&(VARIANT, length)).expect("numbers always encode");
    [&((fields.len() + length) as u32).to_le_bytes(), &fields[..]].concat()
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Attributes {
    pub mode: u32,
    /// The modification time, since the Unix epoch.
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_data_header_is_that_of_an_encoded_record() {
        for length in [1, 127, 128, 16_383, 16_384, 1 << 20] {
            let data = vec![7; length];
            let encoded = thawbox_protocol::message::encode(&Record::Data(Bytes::new(&data))).unwrap();
            assert!([data_header(length), data].concat() == encoded);
        }
    }

    #[test]
    fn the_fixtures_of_records_keep_their_bytes() {
        let name = Bytes::new(b"n");
        let target = Bytes::new(b"t");
        let attributes = Attributes { mode: 0o644, seconds: -2, nanoseconds: 6 };
        let records: [(_, &[u8]); 7] = [
            (Record::File { name, attributes }, b"\x00\x01n\xa4\x03\x03\x06"),
            (Record::Folder { name, attributes }, b"\x01\x01n\xa4\x03\x03\x06"),
            (Record::Link { name, attributes, target }, b"\x02\x01n\xa4\x03\x03\x06\x01t"),
            (Record::Skipped { name }, b"\x03\x01n"),
            (Record::Data(target), b"\x04\x01t"),
            (Record::End, b"\x05"),
            (Record::Failed("m"), b"\x06\x01m"),
        ];
        assert_eq!(VERSION, 1);
        for (record, stored) in records {
            assert_eq!(postcard::to_stdvec(&record).unwrap(), stored);
        }
    }
}
