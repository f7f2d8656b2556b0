//! The owners and modes that the guest has set and the host's files do not have. They are kept for one sandbox.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::IntoBytes;

use crate::host::FileId;

/// With these limits a saved table takes at most about 2 MB, which leaves the VM's state within one message.
const MAX_FILES: usize = 1 << 18;
const MAX_DISTINCT: usize = 4096;
const KEY_BITS: u32 = 52;

/// A user and a group.
pub type Owner = (u32, u32);

/// How a file differs, for the guest, from the host's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Override {
    /// `None` for the default user.
    pub owner: Option<Owner>,
    pub mode: Option<ModeOverride>,
}

/// Permission bits. A `chmod` on the host ends the override.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ModeOverride {
    pub host: u16,
    pub guest: u16,
}

/// A hash of a volume's name and a file's identity, so it follows a file through renames and hard links.
/// It is part of the saved state, and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(u64);

impl Key {
    pub fn new(volume: &str, FileId { device, inode, birth }: FileId) -> Self {
        let seed = xxh3_64_with_seed(volume.as_bytes(), 0);
        let file_id = [device, inode, birth].map(u64::to_le_bytes);
        Self(xxh3_64_with_seed(file_id.as_bytes(), seed) >> (u64::BITS - KEY_BITS))
    }
}

#[derive(Default)]
pub struct Overrides {
    files: BTreeMap<Key, Override>,
    /// How many files have each.
    counts: BTreeMap<Override, usize>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedOverrides {
    distinct: Vec<Override>,
    /// In the order of their keys: the difference from the key before, and an index into `distinct`.
    files: Vec<(u64, usize)>,
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn get(&self, key: Key) -> Override {
        self.files.get(&key).copied().unwrap_or_default()
    }

    /// Whether `new` can be set for a file. One that has yet to be made has no key.
    pub fn has_room(&self, key: Option<Key>, new: Override) -> bool {
        let fits_files = self.files.len() < MAX_FILES || key.is_some_and(|key| self.files.contains_key(&key));
        let fits_distinct = self.counts.len() < MAX_DISTINCT || self.counts.contains_key(&new);
        new == Override::default() || fits_files && fits_distinct
    }

    /// Does not check the limits: the caller must, with [`Self::has_room`].
    pub fn set(&mut self, key: Key, new: Override) {
        self.remove(key);
        if new != Override::default() {
            self.files.insert(key, new);
            *self.counts.entry(new).or_default() += 1;
        }
    }

    pub fn remove(&mut self, key: Key) {
        let Some(old) = self.files.remove(&key) else { return };
        if let Some(count @ 2..) = self.counts.remove(&old) {
            self.counts.insert(old, count - 1);
        }
    }

    pub fn keys(&self) -> BTreeSet<Key> {
        self.files.keys().copied().collect()
    }

    pub fn save(&self) -> SavedOverrides {
        let distinct: Vec<_> = self.counts.keys().copied().collect();
        let mut previous = 0;
        let files = self.files.iter().map(|(Key(key), value)| {
            (key - std::mem::replace(&mut previous, *key), distinct.partition_point(|other| other < value))
        });
        SavedOverrides { files: files.collect(), distinct }
    }

    /// `None` if `saved` is not valid.
    pub fn restore(SavedOverrides { distinct, files }: SavedOverrides) -> Option<Self> {
        if files.len() > MAX_FILES || distinct.len() > MAX_DISTINCT {
            return None;
        }
        let mut overrides = Self::default();
        let mut key = 0_u64;
        for (step, index) in files {
            key = key.checked_add(step)?;
            overrides.set(Key(key), *distinct.get(index)?);
        }
        Some(overrides)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(inode: usize) -> Key {
        Key::new("v", FileId { device: 0, inode: inode as u64, birth: 5 })
    }

    #[test]
    fn the_fixture_is_read_and_written_again() {
        let distinct: &[u8] = &[2, 0, 1, 0xed, 0x03, 0xed, 0x13, 1, 8, 9, 0];
        let files: &[u8] = &[2, 7, 1, 0xc7, 0xbb, 0xd9, 0xa6, 0xf8, 0xce, 0xcd, 0x5, 0];
        let fixture = [distinct, files].concat();
        let overrides = Overrides::restore(postcard::from_bytes(&fixture).unwrap()).unwrap();
        assert_eq!(postcard::to_stdvec(&overrides.save()).unwrap(), fixture);

        assert_eq!(overrides.get(Key(7)), Override { owner: Some((8, 9)), mode: None });
        let mode = Some(ModeOverride { host: 0o755, guest: 0o4755 });
        assert_eq!(overrides.get(key(4)), Override { owner: None, mode });
    }

    #[test]
    fn a_full_table_takes_no_more_and_is_saved_in_two_megabytes() {
        let mode = Some(ModeOverride { host: 0o777, guest: 0o7777 });
        let value = |number: usize| Override { owner: Some((u32::MAX - number as u32, u32::MAX)), mode };
        let mut overrides = Overrides::default();
        for number in 0..MAX_DISTINCT {
            overrides.set(key(number), value(number));
        }
        assert!(overrides.has_room(None, value(0)) && !overrides.has_room(None, value(MAX_DISTINCT)));
        for number in 0..MAX_FILES {
            overrides.set(key(number), value(number % MAX_DISTINCT));
        }
        assert!(!overrides.has_room(None, value(0)) && overrides.has_room(Some(key(1)), value(0)));
        assert!(overrides.has_room(None, Override::default()));
        assert!(postcard::to_stdvec(&overrides.save()).unwrap().len() < 2_000_000);

        for number in 0..MAX_FILES {
            overrides.remove(key(number));
        }
        assert!(overrides.is_empty() && overrides.counts.is_empty());
    }
}
