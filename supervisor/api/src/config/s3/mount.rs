//! One prefix of a bucket that a sandbox is given.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use thawbox_guest_protocol::agent;
use thawbox_guest_protocol::s3::RESERVED;
use thawbox_s3::{Grant, Scope};
use thawbox_store::Digest;

use super::id::folder_name;
use super::{S3, invalid};
use crate::Error;
use crate::config::Size;
use crate::config::volume::guest_path;

/// The most that a session tag can hold.
const MAX_PREFIX: usize = 256;

/// A prefix, and where it appears in the guest. As text it is `s3://BUCKET/PREFIX:GUEST[:ro]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct S3Mount {
    /// The default is [`S3::bucket`].
    pub bucket: Option<String>,
    /// A folder of the bucket, or empty for all of it. `{user}` and `{org}` stand for those ids.
    #[serde(default)]
    pub prefix: String,
    /// An absolute path in the guest.
    pub target: PathBuf,
    /// Whether writes fail.
    #[serde(default)]
    pub read_only: bool,
    /// Whether every file may be run, as those that other tools have stored otherwise cannot.
    /// The default is `read_only`.
    pub executable: Option<bool>,
    /// The most that the prefix may hold, counting what it held before.
    pub quota: Option<Size>,
}

impl FromStr for S3Mount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (source, rest) = text.strip_prefix("s3://")?.rsplit_once(":/")?;
            let (bucket, prefix) = source.split_once('/').unwrap_or((source, ""));
            let (target, mode @ ("rw" | "ro")) = rest.split_once(':').unwrap_or((rest, "rw")) else {
                return None;
            };
            let mount = Self::new(prefix, format!("/{target}"));
            Some(Self { bucket: Some(bucket.into()), read_only: mode == "ro", ..mount })
        };
        parse().ok_or_else(|| {
            Error::Invalid(format!("{text:?} is not s3://BUCKET/PREFIX:/GUEST, with or without :ro after it"))
        })
    }
}

impl S3Mount {
    /// A prefix of the default bucket, which the guest may change at will.
    pub fn new(prefix: impl Into<String>, target: impl Into<PathBuf>) -> Self {
        let prefix = prefix.into();
        let target = target.into();
        Self { bucket: None, prefix, target, read_only: false, executable: None, quota: None }
    }

    /// A valid copy, with nothing left to a default.
    pub(super) fn completed(&self, store: &S3) -> Result<Self, Error> {
        let refuse = |problem: &str| invalid(&format!("cannot mount {:?}: {problem}", self.target));
        let target = guest_path(&self.target)
            .ok_or_else(|| refuse("its target must be an absolute path below /, with no `..`"))?;
        let bucket = self.bucket.as_ref().or(store.bucket.as_ref());
        let bucket = bucket.ok_or_else(|| refuse("no bucket is given (--s3-bucket)"))?;
        if !is_bucket(bucket) {
            return Err(refuse(&format!("{bucket:?} is not the name of a bucket")));
        }
        let mut prefix = self.prefix.strip_suffix('/').unwrap_or(&self.prefix).to_owned();
        for (mark, id) in [("{user}", &store.user), ("{org}", &store.org)] {
            if prefix.contains(mark) {
                let id = id.as_deref().ok_or_else(|| refuse(&format!("{mark} is not given")))?;
                prefix = prefix.replace(mark, &folder_name(id));
            }
        }
        if !self.prefix.is_empty() {
            if prefix.len() > MAX_PREFIX || !prefix.split('/').all(is_folder) {
                return Err(refuse(&format!(
                    "the prefix {prefix:?} must be up to {MAX_PREFIX} bytes of folders whose names have only \
                     letters, digits, spaces and _ . : = + @ -, and are not `.`, `..` or `{RESERVED}*`"
                )));
            }
            prefix.push('/');
        }
        let executable = Some(self.executable.unwrap_or(self.read_only));
        Ok(Self { bucket: Some(bucket.clone()), prefix, target, executable, ..*self })
    }

    /// A guest that is restored with a mount of the same name still has its files open.
    pub(crate) fn name(&self, store: &S3) -> String {
        let [endpoint, bucket] =
            [&store.endpoint, &self.bucket].map(|text| text.as_deref().unwrap_or_default());
        let parts = [
            endpoint.as_bytes(),
            bucket.as_bytes(),
            self.prefix.as_bytes(),
            self.target.as_os_str().as_bytes(),
        ];
        Digest::of_parts(&parts).to_string()[..32].to_owned()
    }

    /// For the gateway.
    pub(crate) fn grant(&self, store: &S3) -> Grant {
        let bucket = self.bucket.clone().unwrap_or_default();
        let prefix = self.prefix.clone();
        Grant {
            name: self.name(store),
            scope: Scope { bucket, prefix, writable: !self.read_only },
            quota: self.quota.map(|size| size.0),
            executable: self.executable == Some(true),
        }
    }

    /// For the guest's agent.
    pub(crate) fn for_guest(&self, store: &S3) -> agent::S3Mount {
        let target = self.target.as_os_str().as_bytes().to_vec().into();
        agent::S3Mount { name: self.name(store), target, writable: !self.read_only }
    }
}

/// Whether `name` can name a bucket. It becomes part of a host name, a path and a policy.
pub fn is_bucket(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-".contains(&byte);
    (3..=63).contains(&name.len()) && name.bytes().all(is_plain) && name.trim_matches(['.', '-']) == name
}

/// These are the characters of a session tag, and none means anything in a policy.
pub fn is_folder(name: &str) -> bool {
    let is_plain = |next: char| next.is_alphanumeric() || " _.:=+@-".contains(next);
    name.chars().all(is_plain) && !["", ".", ".."].contains(&name) && !name.starts_with(RESERVED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_form_names_a_bucket_and_a_prefix_that_is_a_plain_folder() {
        let complete = |text: &str| text.parse::<S3Mount>()?.completed(&S3::default());
        let mount = complete("s3://data/a:b/c:/in:ro").unwrap();
        assert_eq!(
            (mount.bucket.unwrap(), mount.prefix, mount.read_only),
            ("data".into(), "a:b/c/".into(), true)
        );
        assert_eq!(complete("s3://data:/all").unwrap().prefix, "");
        for source in
            ["data", "s3://D*/a", "s3://data/a*", "s3://data//", "s3://data/a/../b", "s3://data/{user}"]
        {
            assert!(complete(&format!("{source}:/in")).is_err(), "{source}");
        }
    }
}
