//! Files and links as git sees them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use sha1_smol::{Digest, Sha1};
use thawbox_protocol::message::CHUNK;

/// All that git keeps of a file's type and permissions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    Executable,
    Link,
}

impl Mode {
    pub fn of_file(executable: bool) -> Self {
        if executable { Self::Executable } else { Self::Plain }
    }

    pub fn octal(self) -> &'static str {
        match self {
            Self::Plain => "100644",
            Self::Executable => "100755",
            Self::Link => "120000",
        }
    }
}

/// Starts the hash that gives the id of `size` bytes of content.
pub fn hasher(size: u64) -> Sha1 {
    Sha1::from(format!("blob {size}\0"))
}

/// One version of a file or link.
#[derive(Clone, Copy)]
pub struct Blob {
    pub mode: Mode,
    pub id: Digest,
    pub size: u64,
    /// Where the file's bytes or the link's target are in the spool, if they were kept.
    pub offset: Option<u64>,
}

impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        (self.mode, self.id) == (other.mode, other.id)
    }
}

/// A range of a file.
#[derive(Clone, Copy)]
pub struct Extent<'a> {
    pub file: &'a File,
    pub offset: u64,
    pub size: u64,
}

impl Extent<'_> {
    pub fn read(self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.size as usize];
        self.file.read_exact_at(&mut bytes, self.offset)?;
        Ok(bytes)
    }

    pub fn chunks(self) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        (0..self.size).step_by(CHUNK).map(move |start| {
            Self { offset: self.offset + start, size: (self.size - start).min(CHUNK as u64), ..self }.read()
        })
    }
}
