//! Measures things that share files, by hard links or by naming the same ones.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::Serialize;
use walkdir::WalkDir;

/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;

/// Bytes of the disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Room {
    /// All that something needs.
    pub size: u64,
    /// The part that nothing else needs.
    pub frees: u64,
}

pub struct Inventory {
    inodes: Vec<Inode>,
    count: usize,
}

#[derive(Default)]
struct Inode {
    bytes: u64,
    /// The indexes of the things that need it.
    holders: BTreeSet<usize>,
    /// How many of its names none of those has.
    other_links: u64,
}

impl Inventory {
    /// Each thing has some files and folders, and some bytes that have no name. What cannot be read is left out.
    pub fn of<'a>(things: impl ExactSizeIterator<Item = (&'a [PathBuf], u64)>) -> Self {
        let count = things.len();
        let mut named = HashMap::new();
        let mut unnamed = Vec::new();
        let mut links = HashSet::new();
        for (index, (paths, bytes)) in things.enumerate() {
            unnamed.push(Inode { bytes, holders: [index].into(), other_links: 0 });
            for entry in paths.iter().flat_map(WalkDir::new).flatten() {
                let Ok(file) = entry.metadata() else { continue };
                let inode = named.entry((file.dev(), file.ino())).or_insert_with(|| Inode {
                    bytes: file.blocks() * BLOCK_BYTES,
                    other_links: if file.is_dir() { 0 } else { file.nlink() },
                    ..Inode::default()
                });
                inode.holders.insert(index);
                if inode.other_links > 0 && (file.nlink() == 1 || links.insert(entry.into_path())) {
                    inode.other_links -= 1;
                }
            }
        }
        Self { inodes: named.into_values().chain(unnamed).collect(), count }
    }

    /// That of several things together, which `is_chosen` knows by their indexes.
    pub fn room_of(&self, is_chosen: impl Fn(usize) -> bool) -> Room {
        let mut room = Room::default();
        for Inode { bytes, holders, other_links } in &self.inodes {
            let chosen = holders.iter().filter(|index| is_chosen(**index)).count();
            room.size += if chosen > 0 { *bytes } else { 0 };
            room.frees += if chosen == holders.len() && *other_links == 0 { *bytes } else { 0 };
        }
        room
    }

    pub fn room_of_each(&self) -> Vec<Room> {
        let mut rooms = vec![Room::default(); self.count];
        for Inode { bytes, holders, other_links } in &self.inodes {
            for index in holders {
                rooms[*index].size += bytes;
                rooms[*index].frees += if holders.len() == 1 && *other_links == 0 { *bytes } else { 0 };
            }
        }
        rooms
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_is_freed_only_with_all_that_need_it_and_all_of_its_names() {
        let folder = tempfile::tempdir().unwrap();
        let [own, shared, linked, link, held, outside] =
            ["own", "shared", "linked", "link", "held", "outside"].map(|name| folder.path().join(name));
        for path in [&own, &shared, &linked, &held] {
            fs::write(path, [1; 4096]).unwrap();
        }
        fs::hard_link(&linked, &link).and_then(|()| fs::hard_link(&held, outside)).unwrap();
        let unit = own.metadata().unwrap().blocks() * BLOCK_BYTES;
        let things = [vec![own, shared.clone(), linked, held], vec![shared, link]];
        let inventory = Inventory::of(things.iter().map(|paths| (&paths[..], 0)));
        let room = |size, frees| Room { size: size * unit, frees: frees * unit };
        assert_eq!(inventory.room_of_each(), [room(4, 1), room(2, 0)]);
        assert_eq!(inventory.room_of(|_| true), room(4, 3));
    }
}
