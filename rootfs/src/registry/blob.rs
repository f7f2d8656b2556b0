//! Reads a blob or a manifest, and goes on from where a download was cut.

use std::io::{self, Read};

use thawbox_http_client::Backoff;
use ureq::BodyReader;
use ureq::http::StatusCode;

use super::{RegistryError, Repository, new_backoff};

/// A download that gets this much further between two cuts is not given up on.
const PROGRESS_BYTES: u64 = 64 << 10;

pub struct BlobReader<'a> {
    repository: &'a Repository<'a>,
    path: String,
    accept: &'static str,
    body: BodyReader<'static>,
    offset: u64,
    /// The offset of the first of the cuts since there was progress, and the attempts that are left for them.
    cuts: Option<(u64, Backoff)>,
}

impl<'a> BlobReader<'a> {
    pub fn open(
        repository: &'a Repository,
        path: String,
        accept: &'static str,
    ) -> Result<Self, RegistryError> {
        let reply = repository.fetch(&path, &[("accept", accept)], &mut new_backoff())?;
        Ok(Self {
            repository,
            path,
            accept,
            body: reply.response.into_body().into_reader(),
            offset: 0,
            cuts: None,
        })
    }

    fn resume(&mut self, mut cause: io::Error) -> io::Result<()> {
        self.cuts.take_if(|(offset, _)| self.offset - *offset >= PROGRESS_BYTES);
        let (_, backoff) = self.cuts.get_or_insert_with(|| (self.offset, new_backoff()));
        let range = format!("bytes={}-", self.offset);
        while backoff.wait(None) {
            let reply =
                self.repository.fetch(&self.path, &[("accept", self.accept), ("range", &range)], backoff);
            let response = reply.map_err(io::Error::other)?.response;
            // A registry need not know ranges. One that sends the wrong bytes is found out by the digest.
            let known = if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { self.offset };
            self.body = response.into_body().into_reader();
            match io::copy(&mut (&mut self.body).take(known), &mut io::sink()) {
                Ok(_) => return Ok(()),
                Err(error) => cause = error,
            }
        }
        Err(cause)
    }
}

impl Read for BlobReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.repository.ensure_wanted().map_err(io::Error::other)?;
            match self.body.read(buffer) {
                Ok(count) => {
                    self.offset += count as u64;
                    return Ok(count);
                }
                Err(cause) => self.resume(cause)?,
            }
        }
    }
}
