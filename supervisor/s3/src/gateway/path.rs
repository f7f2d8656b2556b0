//! The one place where a guest's paths become keys.

use rustix::io::Errno;
use thawbox_guest_protocol::s3::{MAX_NAME, RESERVED};

/// S3's limit, less room for a folder's attributes.
const MAX_KEY: usize = 1024 - 24;

/// A name in a folder of a mount.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectPath {
    /// What the keys in that folder begin with.
    pub folder: String,
    pub name: String,
}

impl ObjectPath {
    pub fn new(prefix: &str, path: &str) -> Result<Self, Errno> {
        path.split('/').try_for_each(check_name)?;
        check_length(prefix.len() + path.len())?;
        let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        Ok(Self { folder: format!("{prefix}{folder}"), name: name.into() })
    }

    /// The key that a file with this path has.
    pub fn key(&self) -> String {
        format!("{}{}", self.folder, self.name)
    }

    /// The prefix of the keys inside a folder with this path.
    pub fn folder_prefix(&self) -> String {
        self.key() + "/"
    }
}

pub fn check_name(name: &str) -> Result<(), Errno> {
    match name {
        "" | "." | ".." => Err(Errno::INVAL),
        _ if name.contains(['\0', '/']) => Err(Errno::INVAL),
        _ if name.starts_with(RESERVED) => Err(Errno::PERM),
        _ if name.len() > MAX_NAME => Err(Errno::NAMETOOLONG),
        _ => Ok(()),
    }
}

pub fn check_length(key_length: usize) -> Result<(), Errno> {
    if key_length > MAX_KEY { Err(Errno::NAMETOOLONG) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_the_prefix_or_into_thawboxs_own_objects() {
        assert_eq!(ObjectPath::new("users/al/", "a b/+%é").unwrap().key(), "users/al/a b/+%é");
        let long = ["x".repeat(250).as_str(); 4].join("/");
        for path in ["", "/a", "a/", "a//b", "../alice/x", "a/./b", "a\0", ".thawbox-snapshots/x", &long] {
            assert!(ObjectPath::new("users/al/", path).is_err(), "{path:?}");
        }
    }
}
