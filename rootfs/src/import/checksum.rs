//! The digests by which OCI names content, and streams that are checked against them.

use std::fmt;
use std::io::{self, Read};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use sha2::{Digest, Sha256, Sha512};

use super::ImportError;

/// `sha256:HEX` or `sha512:HEX`, and so safe in a path, a URL or a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum(String);

impl Checksum {
    pub fn parse(text: &str) -> Option<Self> {
        let (algorithm, hex) = text.split_once(':')?;
        let valid = matches!((algorithm, hex.len()), ("sha256", 64) | ("sha512", 128))
            && hex.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        valid.then(|| Self(text.to_owned()))
    }

    pub fn verify(&self, what: &str, content: &[u8]) -> Result<(), ImportError> {
        Checked::new(content, what.to_owned(), Some(self), None).finish()
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Checksum {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Self::parse(&text).ok_or_else(|| D::Error::custom(format!("{text} is not a sha256 or sha512 digest")))
    }
}

enum Hasher {
    Sha256(Sha256),
    Sha512(Sha512),
}

impl Hasher {
    fn like(digest: &Checksum) -> Self {
        if digest.0.starts_with("sha256") { Self::Sha256(Sha256::new()) } else { Self::Sha512(Sha512::new()) }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(state) => state.update(bytes),
            Self::Sha512(state) => state.update(bytes),
        }
    }

    fn finish(self) -> String {
        match self {
            Self::Sha256(state) => format!("sha256:{}", hex::encode(state.finalize())),
            Self::Sha512(state) => format!("sha512:{}", hex::encode(state.finalize())),
        }
    }
}

/// A stream whose content must not be trusted before [`Self::finish`] has accepted it.
pub struct Checked<R> {
    stream: io::Take<R>,
    what: String,
    digest: Option<(Checksum, Hasher)>,
    size: Option<u64>,
    got: u64,
    /// Kept here because decoders reword the errors that pass through them.
    failure: Option<io::Error>,
}

impl<R: Read> Checked<R> {
    pub fn new(stream: R, what: String, digest: Option<&Checksum>, size: Option<u64>) -> Self {
        let stream = stream.take(size.map_or(u64::MAX, |size| size.saturating_add(1)));
        let digest = digest.map(|digest| (digest.clone(), Hasher::like(digest)));
        Self { stream, what, digest, size, got: 0, failure: None }
    }

    /// Reads the rest, and compares the whole with what was promised.
    pub fn finish(mut self) -> Result<(), ImportError> {
        let _kept_in_failure = io::copy(&mut self, &mut io::sink());
        let Self { stream: _, what, digest, size, got, failure } = self;
        match (size, failure) {
            (Some(expected), cause) if got < expected => {
                Err(ImportError::CutShort { what, got, expected, cause })
            }
            (Some(expected), _) if got > expected => Err(ImportError::TooLong { what, expected }),
            (None, Some(cause)) => Err(ImportError::Unreadable { what, cause }),
            _ => match digest.map(|(expected, hasher)| (expected.0, hasher.finish())) {
                Some((expected, actual)) if actual != expected => {
                    Err(ImportError::WrongDigest { what, actual, expected })
                }
                _ => Ok(()),
            },
        }
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(failure) = &self.failure {
                return Err(io::Error::new(failure.kind(), failure.to_string()));
            }
            match self.stream.read(buffer) {
                Ok(count) => {
                    self.got += count as u64;
                    if let Some((_, hasher)) = &mut self.digest {
                        hasher.update(&buffer[..count]);
                    }
                    return Ok(count);
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => self.failure = Some(cause),
            }
        }
    }
}
