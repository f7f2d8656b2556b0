//! The files that the guest knows by number.
//!
//! A node holds no descriptor, only the names under which the file was last seen and its identity. Each use
//! finds it again from its volume's root. If that leads elsewhere the answer is ESTALE, on which Linux looks the
//! path up afresh. So any number of files can be known, and a node can be dropped or saved at any time.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::abi::Name;
use crate::host::{FileId, Stamp, Stat};

/// Numbers below this are not files of the host's.
pub const FIRST: u64 = 16;
/// Past this many, the quarter that was used longest ago is dropped.
const MAX_NODES: usize = 1 << 18;
const MAX_NAMES: usize = 8;
const MAX_DEPTH: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    pub volume: usize,
    pub location: Location,
    pub file_id: FileId,
    pub is_folder: bool,
    pub lookups: u64,
    #[serde(skip)]
    pub runtime: NodeRuntime,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Location {
    /// The volume's own folder.
    Root,
    /// Whatever has the name of the one file that is shared. The guest has it mounted, and never looks it up again.
    SharedFile,
    /// Under these names in these folders, the latest last.
    Named(Vec<(u64, ByteBuf)>),
}

/// Runtime state that a snapshot does not save.
#[derive(Clone, Default)]
pub struct NodeRuntime {
    pub last_use: u64,
    pub handles: BTreeSet<u64>,
    /// The state of the file that the guest's cached pages are known to match.
    pub cached: Option<Stamp>,
    /// Its latest attributes while it is open, for when the host takes its name and 9p can no longer describe it.
    pub last_stat: Option<Box<Stat>>,
    /// The guest has removed its last name. Not every file system still describes it then.
    pub orphan: Option<Box<Stat>>,
}

pub struct Nodes {
    pub all: BTreeMap<u64, Node>,
    by_identity: BTreeMap<(usize, Option<FileId>, bool), u64>,
    pub next: u64,
    clock: u64,
}

impl Node {
    /// A root and a shared file are each the only one of their volume.
    fn key(&self) -> (usize, Option<FileId>, bool) {
        (self.volume, matches!(self.location, Location::Named(_)).then_some(self.file_id), self.is_folder)
    }

    /// The folders that it was seen in.
    pub fn parents(&self) -> impl Iterator<Item = u64> {
        self.names().iter().map(|(parent, _)| *parent)
    }

    pub fn names(&self) -> &[(u64, ByteBuf)] {
        if let Location::Named(names) = &self.location { names } else { &[] }
    }

    pub fn add_name(&mut self, parent: u64, name: Name) {
        self.remove_name(parent, name);
        if let Location::Named(names) = &mut self.location {
            let kept = if self.is_folder { 0 } else { MAX_NAMES - 1 };
            names.drain(..names.len().saturating_sub(kept));
            names.push((parent, name.bytes().to_vec().into()));
        }
    }

    pub fn remove_name(&mut self, parent: u64, name: Name) {
        if let Location::Named(names) = &mut self.location {
            names.retain(|known| (known.0, &known.1[..]) != (parent, name.bytes()));
        }
    }
}

impl Nodes {
    pub fn new(all: BTreeMap<u64, Node>, next: u64) -> Self {
        Self { by_identity: all.iter().map(|(id, node)| (node.key(), *id)).collect(), all, next, clock: 0 }
    }

    pub fn get(&mut self, id: u64) -> Option<&mut Node> {
        self.clock += 1;
        let node = self.all.get_mut(&id)?;
        node.runtime.last_use = self.clock;
        Some(node)
    }

    /// The node of a file with a name, if the guest knows it.
    pub fn of(&self, volume: usize, stat: &Stat) -> Option<u64> {
        self.by_identity.get(&(volume, Some(stat.file_id), stat.kind().is_dir())).copied()
    }

    /// Counts a lookup of a file, which gets a node if it has none.
    pub fn count_lookup(&mut self, volume: usize, location: Location, stat: &Stat) -> (u64, &mut Node) {
        if self.all.len() >= MAX_NODES {
            self.evict();
        }
        let file_id = stat.file_id;
        let is_folder = stat.kind().is_dir();
        let new = Node { volume, location, file_id, is_folder, lookups: 0, runtime: NodeRuntime::default() };
        // Numbers are never used twice.
        let id = *self.by_identity.entry(new.key()).or_insert(self.next);
        self.next = self.next.max(id.saturating_add(1));
        self.clock += 1;
        let node = self.all.entry(id).or_insert(new);
        node.lookups = node.lookups.saturating_add(1);
        node.runtime.last_use = self.clock;
        (id, node)
    }

    /// Takes back lookups, and drops the node if nothing else needs it.
    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.all.get_mut(&id) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 && node.runtime.handles.is_empty() {
            self.unindex(id);
            self.all.remove(&id);
        }
    }

    /// Gives the next lookup of a file with this node's identity a new node.
    pub fn unindex(&mut self, id: u64) {
        if let Some(key) =
            self.all.get(&id).map(Node::key).filter(|key| self.by_identity.get(key) == Some(&id))
        {
            self.by_identity.remove(&key);
        }
    }

    /// The path of `name` in the folder `parent`, from their volume's root.
    pub fn path(&self, mut parent: u64, name: &[u8]) -> Option<Vec<u8>> {
        let mut names = vec![name];
        // Moves on the host, or a hostile guest, can make folders seem to contain each other.
        while names.len() <= MAX_DEPTH {
            let folder = self.all.get(&parent)?;
            if matches!(folder.location, Location::Root) {
                names.reverse();
                return Some(names.join(&b'/'));
            }
            let (above, name) = folder.names().last()?;
            names.push(name);
            parent = *above;
        }
        None
    }

    /// All nodes, with those first whose loss the guest would notice most.
    pub fn by_priority(&self) -> Vec<u64> {
        let mut ids: Vec<_> = self.all.keys().copied().collect();
        ids.sort_by_cached_key(|id| {
            let node = &self.all[id];
            let is_mounted = !matches!(node.location, Location::Named(_));
            std::cmp::Reverse((
                is_mounted,
                !node.runtime.handles.is_empty(),
                node.is_folder,
                node.runtime.last_use,
            ))
        });
        ids
    }

    fn evict(&mut self) {
        for id in self.by_priority().into_iter().skip(MAX_NODES / 4 * 3) {
            self.forget(id, u64::MAX);
        }
    }
}
