//! What a restored server needs, so that its guest's files are still open.
//!
//! It is only names and identities. Every file is found again under the rules of the volumes that the restored
//! sandbox has, so nothing here grants any access.
//!
//! The format is a [`State`], and then [`SavedOverrides`] if there are any.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use thawbox_protocol::virtiofs::CACHE_TIMEOUT;

use crate::abi::Name;
use crate::files::{self, Handle};
use crate::host::FileId;
use crate::nodes::{self, Location, Node, Nodes};
use crate::overrides::{Overrides, SavedOverrides};

use crate::{Error, Server};

/// About how many bytes of nodes are saved. The guest looks the others up again.
const NODE_BUDGET: usize = 1 << 20;
const NODE_BYTES: usize = 32;
/// Linux rounds a timeout up to its timer's ticks, which are at most 10 ms apart.
const ROUNDING: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
struct State {
    /// The names of the volumes, to which nodes refer by position.
    volumes: Vec<String>,
    features: u64,
    owner: (u32, u32),
    nodes: BTreeMap<u64, Node>,
    next_node: u64,
    /// Each handle's node, access and file.
    handles: BTreeMap<u64, (u64, u32, FileId)>,
    next_handle: u64,
}

/// For how much longer, by its own clock, the guest of a saved server may use the names and attributes that it
/// has cached. It is zero if the server had no volumes.
pub fn cache_timeout(state: &[u8]) -> Duration {
    // The state begins with the names of the volumes.
    let has_volumes = postcard::from_bytes::<Vec<String>>(state).is_ok_and(|names| !names.is_empty());
    if has_volumes { CACHE_TIMEOUT + ROUNDING } else { Duration::ZERO }
}

impl Server {
    /// The state for [`Self::restore`].
    pub fn save(&self) -> Vec<u8> {
        let Self {
            volumes,
            nodes,
            handles,
            next_handle,
            syncs: _, // their requests start them again
            locks,
            features,
            owner,
            overrides,
            next_collection: _,
            max_descriptors: _,
            audit_hook: _,
            io_bytes: _,
        } = self;
        // A lock cannot be carried over, and its holder must not go on as if it had been.
        let locked: BTreeSet<_> = locks.held().collect();
        let is_safe = |handle: &Handle| {
            !handle.has_flock && !locked.contains(&handle.node) && handle.file_id.birth != 0
        };
        let handles = handles.iter().filter(|(_, handle)| is_safe(handle));
        let state = State {
            volumes: volumes.iter().map(|volume| volume.name.clone()).collect(),
            features: *features,
            owner: *owner,
            nodes: nodes_to_save(nodes),
            next_node: nodes.next,
            handles: handles
                .map(|(number, handle)| (*number, (handle.node, handle.access.bits(), handle.file_id)))
                .collect(),
            next_handle: *next_handle,
        };
        let bytes = if overrides.is_empty() {
            postcard::to_stdvec(&state)
        } else {
            postcard::to_stdvec(&(state, overrides.save()))
        };
        bytes.expect("plain data always encodes")
    }

    /// Gives a new server the files of a saved one, as far as it has the same volumes.
    pub fn restore(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let (state, rest) = postcard::take_from_bytes(bytes).or(Err(Error::BadState))?;
        let State { volumes, features, owner, mut nodes, next_node, handles, next_handle } = state;
        if !rest.is_empty() {
            let saved: SavedOverrides = postcard::from_bytes(rest).or(Err(Error::BadState))?;
            self.overrides = Overrides::restore(saved).ok_or(Error::BadState)?;
        }
        let is_valid = |(id, node): (&u64, &Node)| {
            (nodes::FIRST..next_node).contains(id)
                && node.names().iter().all(|(_, name)| Name::new(name).is_ok())
        };
        if !nodes.iter().all(is_valid)
            || next_node < nodes::FIRST
            || handles.keys().any(|number| *number >= next_handle)
        {
            return Err(Error::BadState);
        }
        nodes.retain(|_, node| {
            let same = |name: &String| self.volumes.iter().position(|volume| volume.name == *name);
            volumes.get(node.volume).and_then(same).map(|index| node.volume = index).is_some()
        });
        for (number, (id, access, file_id)) in handles.into_iter().take(self.max_descriptors) {
            let Some(node) = nodes.get_mut(&id) else { continue };
            node.runtime.handles.insert(number);
            let access = files::access(access).or(Err(Error::BadState))?;
            let state = files::HandleState::Restored;
            self.handles.insert(number, Handle { node: id, access, file_id, state, has_flock: false });
        }
        // A later sync covers what the guest wrote before the save too.
        for volume in self.volumes.iter_mut().filter(|volume| volumes.contains(&volume.name)) {
            volume.mark_dirty();
        }
        self.nodes = Nodes::new(nodes, next_node);
        self.next_handle = next_handle;
        self.features = features;
        self.owner = owner;
        Ok(())
    }
}

/// The nodes that matter most, with the folders above them. One that could not be told from a later file with
/// its inode is left out.
fn nodes_to_save(nodes: &Nodes) -> BTreeMap<u64, Node> {
    let mut kept = BTreeMap::new();
    let mut room = NODE_BUDGET;
    let mut pending = nodes.by_priority();
    pending.reverse();
    while let Some(id) = pending.pop().filter(|_| room > 0) {
        let Some(node) = nodes.all.get(&id).filter(|_| !kept.contains_key(&id)) else { continue };
        if node.file_id.birth != 0 || !matches!(node.location, Location::Named(_)) {
            room = room
                .saturating_sub(NODE_BYTES + node.names().iter().map(|(_, name)| name.len()).sum::<usize>());
            pending.extend(node.parents());
            kept.insert(id, node.clone());
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_is_read_and_written_again() {
        let parts: [&[u8]; 5] = [
            &[1, 1, b'v', 7, 8, 9, 3],
            &[16, 0, 0, 0, 1, 2, 1, 3],
            &[17, 0, 2, 1, 16, 1, b'f', 0, 4, 5, 0, 6],
            &[18, 0, 1, 0, 4, 5, 0, 1],
            &[19, 1, 1, 17, 2, 0, 4, 5, 2],
        ];
        let state: State = postcard::from_bytes(&parts.concat()).unwrap();
        assert_eq!(postcard::to_stdvec(&state).unwrap(), parts.concat());
        let mut server = Server::new(&[]).unwrap();
        server.restore(&parts.concat()).unwrap();
        assert!(server.overrides.is_empty());
        server.restore(&[&parts.concat()[..], &[1, 1, 8, 9, 0, 1, 7, 0]].concat()).unwrap();
        assert!(!server.overrides.is_empty());

        let State { volumes, features, owner, nodes, next_node, handles, next_handle } = state;
        assert_eq!((&*volumes[0], features, owner, next_node, next_handle), ("v", 7, (8, 9), 19, 2));
        assert!(matches!(
            (&nodes[&16].location, &nodes[&18].location),
            (Location::Root, Location::SharedFile)
        ));
        let file = &nodes[&17];
        let file_id = FileId { device: 0, inode: 4, birth: 5 };
        assert_eq!((file.file_id, file.is_folder, file.lookups), (file_id, false, 6));
        assert_eq!(file.names(), [(16, b"f".to_vec().into())]);
        assert_eq!(handles[&1], (17, 2, file_id));
    }
}
