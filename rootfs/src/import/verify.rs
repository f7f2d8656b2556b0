//! Checks content against the digest and the size that its descriptor states.

use std::io::{self, Read};

use super::ImportError;
use crate::oci::{Hasher, OciDigest};

pub fn verify(digest: &OciDigest, what: &str, content: &[u8]) -> Result<(), ImportError> {
    VerifyingReader::new(content, what.to_owned(), Some(digest), None).finish()
}

/// A stream whose content must not be trusted before [`Self::finish`] has accepted it.
pub struct VerifyingReader<R> {
    stream: io::Take<R>,
    what: String,
    digest: Option<(OciDigest, Hasher)>,
    size: Option<u64>,
    bytes_read: u64,
    /// Kept here because decoders reword the errors that pass through them.
    failure: Option<io::Error>,
}

impl<R: Read> VerifyingReader<R> {
    pub fn new(stream: R, what: String, digest: Option<&OciDigest>, size: Option<u64>) -> Self {
        let stream = stream.take(size.map_or(u64::MAX, |size| size.saturating_add(1)));
        let digest = digest.map(|digest| (digest.clone(), Hasher::for_digest(digest)));
        Self { stream, what, digest, size, bytes_read: 0, failure: None }
    }

    /// Reads the rest, and compares the whole with what was promised.
    pub fn finish(mut self) -> Result<(), ImportError> {
        // `read` keeps any error in `self.failure`.
        let _ = io::copy(&mut self, &mut io::sink());
        let Self { stream: _, what, digest, size, bytes_read, failure } = self;
        match (size, failure) {
            (Some(expected), cause) if bytes_read < expected => {
                Err(ImportError::CutShort { what, bytes_read, expected, cause })
            }
            (Some(expected), _) if bytes_read > expected => Err(ImportError::TooLong { what, expected }),
            (None, Some(cause)) => Err(ImportError::Unreadable { what, cause }),
            _ => match digest.map(|(expected, hasher)| (expected.to_string(), hasher.finish())) {
                Some((expected, actual)) if actual != expected => {
                    Err(ImportError::WrongDigest { what, actual, expected })
                }
                _ => Ok(()),
            },
        }
    }
}

impl<R: Read> Read for VerifyingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(failure) = &self.failure {
                return Err(io::Error::new(failure.kind(), failure.to_string()));
            }
            match self.stream.read(buffer) {
                Ok(count) => {
                    self.bytes_read += count as u64;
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
