//! The record of what the last `setup` asked for, from which its kernel can be built again.

use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};

use thawbox_store::{AtomicFile, Cache, Digest, IoContext};

use crate::config::Config;
use crate::{CACHE_KIND, Error, Recipe, build};

/// The file holds this, the tarball's path if any, and the options, separated by zero bytes.
const HEADER: &[u8] = b"thawbox kernel choice 1";

#[derive(Default, PartialEq)]
pub(crate) struct Choice {
    /// An absolute path.
    pub tarball: Option<PathBuf>,
    /// The user's options, without comments. Their file may be gone by the next build.
    pub options: String,
}

impl Choice {
    pub fn of(recipe: &Recipe) -> Result<Self, Error> {
        let Recipe { source, fragment } = recipe;
        let tarball =
            source.as_ref().map(|path| path::absolute(path).io_context("locate", path)).transpose()?;
        let fragment = fragment.as_ref().map(|path| fs::read(path).io_context("read", path)).transpose()?;
        let options = Config::parse(&String::from_utf8_lossy(&fragment.unwrap_or_default()))?.to_string();
        Ok(Self { tarball, options })
    }

    pub fn load(cache: &Cache) -> Result<Self, Error> {
        let path = location(cache);
        match fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => Self::decode(&bytes.io_context("read", &path)?).ok_or(Error::DamagedChoice(path)),
        }
    }

    pub fn save(&self, cache: &Cache) -> Result<(), Error> {
        Ok(AtomicFile::write_whole(&location(cache), &self.encode())?)
    }

    /// The cache key of this choice's kernel. It does not depend on the source's content, so it is cheap.
    pub fn key(&self) -> Digest {
        Digest::of_parts(&[&build::identity().0, &self.encode()])
    }

    fn encode(&self) -> Vec<u8> {
        let tarball = self.tarball.as_ref().map(|path| path.as_os_str().as_bytes());
        [HEADER, tarball.unwrap_or_default(), self.options.as_bytes()].join(&0)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let parts: Vec<_> = bytes.splitn(3, |&byte| byte == 0).collect();
        let [HEADER, tarball, options] = parts[..] else { return None };
        Some(Self {
            tarball: (!tarball.is_empty()).then(|| OsStr::from_bytes(tarball).into()),
            options: str::from_utf8(options).ok()?.to_owned(),
        })
    }
}

fn location(cache: &Cache) -> PathBuf {
    cache.folder().join(CACHE_KIND).join("choice")
}
