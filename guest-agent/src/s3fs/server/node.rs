//! One file or folder.

use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use thawbox_guest_protocol::s3::{Attributes, Entry};

pub struct Node {
    /// Its folder and its name there, unless it has been removed.
    pub dentry: Option<(u64, String)>,
    /// The FUSE lookup count.
    pub lookups: u64,
    pub is_folder: bool,
    /// Of the object that it is based on. A file that has never been stored has none.
    pub version: Option<String>,
    pub size: u64,
    pub modified: Duration,
    /// Unless it has been set, it is the same as `modified`.
    pub accessed: Option<Duration>,
    pub attributes: Attributes,
    pub local: LocalAttributes,
    /// Goes up when someone else replaces the content.
    pub generation: u64,
    /// The generation of the pages that the kernel may have.
    pub cached: u64,
    pub handles: u32,
    pub writers: u32,
    /// How many calls to `close` or `fsync` are waiting for its upload.
    pub syncs: u32,
    pub unsent: Unsent,
    /// When its content was last changed here.
    pub written: Instant,
    /// Whether it has lost its name to another writer's file. The kernel may still know it by that name.
    pub is_stale: bool,
    /// When its attributes were last known to be right, and when they expire.
    pub verified_at: Instant,
    pub expires: Instant,
    /// When the last of the timeouts that the kernel was given for it ends.
    pub kernel_expires: Instant,
    pub staging: Arc<Mutex<Staging>>,
}

/// A file's copy on the guest's disk, while it is being written or has unsent writes.
#[derive(Default)]
pub struct Staging {
    pub file: Option<File>,
    /// Once someone else has written first: the path of the conflict copy, and its version.
    pub conflict: Option<(String, Option<String>)>,
}

/// What a file has that the store lacks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unsent {
    Nothing,
    /// It was opened with `O_TRUNC`, and nothing has been written. A shell's `>` closes a file once in this
    /// state, so the old object stays until the last descriptor is gone.
    Truncation,
    Writes,
    /// Changes of the sandbox that this one is a clone of. They are uploaded only if this one writes too.
    Inherited,
}

/// Attributes that the store does not keep, and only this sandbox sees.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct LocalAttributes {
    pub mode: Option<u16>,
    pub owner: Option<(u32, u32)>,
    /// Whether it is a folder whose time has been set.
    pub has_time: bool,
}

/// The host's answer to a lookup.
#[derive(Clone)]
pub struct LookupResult {
    pub entry: Entry,
    pub asked: Instant,
    pub expires: Instant,
}

impl Node {
    pub fn new(is_folder: bool) -> Self {
        let now = Instant::now();
        Self {
            dentry: None,
            lookups: 0,
            is_folder,
            version: None,
            size: 0,
            modified: wall_time(),
            accessed: None,
            attributes: Attributes::default(),
            local: LocalAttributes::default(),
            generation: 0,
            cached: 0,
            handles: 0,
            writers: 0,
            syncs: 0,
            unsent: Unsent::Nothing,
            written: now,
            is_stale: false,
            verified_at: now,
            expires: now,
            kernel_expires: now,
            staging: Arc::default(),
        }
    }

    /// Whether it has to be uploaded.
    pub fn is_dirty(&self) -> bool {
        self.dentry.is_some() && matches!(self.unsent, Unsent::Truncation | Unsent::Writes)
    }

    /// While a file is being written it keeps its version, so that anyone else's write is a conflict.
    pub fn is_pinned(&self) -> bool {
        self.writers > 0 || self.is_dirty()
    }

    /// The mode that any other sandbox sees.
    pub fn stored_mode(&self) -> u16 {
        match self.attributes {
            Attributes { link: true, .. } => 0o777,
            Attributes { executable, .. } if executable || self.is_folder => 0o755,
            _ => 0o644,
        }
    }

    pub fn note_write(&mut self, size: u64, unsent: Unsent) {
        let now = Instant::now();
        self.size = size;
        self.unsent = unsent;
        self.verified_at = now;
        self.written = now;
        self.modified = wall_time();
        self.attributes.modified = None;
    }

    pub fn is_kind_of(&self, entry: &Entry) -> bool {
        match entry {
            Entry::Folder => self.is_folder,
            Entry::File { attributes, .. } => !self.is_folder && attributes.link == self.attributes.link,
        }
    }

    pub fn has_version_of(&self, entry: &Entry) -> bool {
        match entry {
            Entry::Folder => true,
            Entry::File { version, .. } => self.version.as_ref() == Some(version),
        }
    }

    pub fn update(&mut self, LookupResult { entry, asked, expires }: LookupResult) {
        self.verified_at = asked;
        self.expires = expires;
        let Entry::File { version, size, stored, attributes } = entry else { return };
        if self.version.as_ref() != Some(&version) {
            self.version = Some(version);
            self.size = size;
            self.modified = stored;
            self.generation += 1;
        }
        self.modified = attributes.modified.unwrap_or(self.modified);
        self.attributes = attributes;
    }
}

pub fn wall_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
