//! What a restored server needs, so that its guest's files are still open.
//!
//! It is only names and identities. Every file is found again under the rules of the shares that the restored
//! sandbox has, so nothing here grants any access.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::abi::Name;
use crate::files::{self, Handle};
use crate::host::Identity;
use crate::nodes::{self, Node, Nodes, Place};
use crate::{Error, Server};

/// About how many bytes of nodes are saved. The guest looks the others up again.
const NODE_BUDGET: usize = 1 << 20;
const NODE_BYTES: usize = 32;

#[derive(Serialize, Deserialize)]
struct State {
    /// The names of the shares, to which nodes refer by position.
    volumes: Vec<String>,
    features: u64,
    owner: (u32, u32),
    nodes: BTreeMap<u64, Node>,
    next_node: u64,
    /// Each handle's node, access and file.
    handles: BTreeMap<u64, (u64, u32, Identity)>,
    next_handle: u64,
}

impl Server {
    /// The state for [`Self::restore`].
    pub fn save(&self) -> Vec<u8> {
        let Self {
            volumes,
            nodes,
            handles,
            next_handle,
            locks,
            features,
            owner,
            bounced: _,
            max_descriptors: _,
            witness: _,
            moved: _,
        } = self;
        // A lock cannot be carried over, and its holder must not go on as if it had been.
        let locked: BTreeSet<_> = locks.held().collect();
        let is_safe = |handle: &Handle| {
            !handle.has_flock && !locked.contains(&handle.node) && handle.identity.birth != 0
        };
        let handles = handles.iter().filter(|(_, handle)| is_safe(handle));
        let state = State {
            volumes: volumes.iter().map(|volume| volume.name.clone()).collect(),
            features: *features,
            owner: *owner,
            nodes: worthiest(nodes),
            next_node: nodes.next,
            handles: handles
                .map(|(number, handle)| (*number, (handle.node, handle.access.bits(), handle.identity)))
                .collect(),
            next_handle: *next_handle,
        };
        postcard::to_stdvec(&state).expect("plain data always encodes")
    }

    /// Gives a new server the files of a saved one, as far as it has the same shares.
    pub fn restore(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let State { volumes, features, owner, mut nodes, next_node, handles, next_handle } =
            postcard::from_bytes(bytes).or(Err(Error::BadState))?;
        let is_sound = |(id, node): (&u64, &Node)| {
            (nodes::FIRST..next_node).contains(id)
                && node.names().iter().all(|(_, name)| Name::new(name).is_ok())
        };
        if !nodes.iter().all(is_sound)
            || next_node < nodes::FIRST
            || handles.keys().any(|number| *number >= next_handle)
        {
            return Err(Error::BadState);
        }
        nodes.retain(|_, node| {
            let same = |name: &String| self.volumes.iter().position(|volume| volume.name == *name);
            volumes.get(node.volume).and_then(same).map(|index| node.volume = index).is_some()
        });
        for (number, (id, access, identity)) in handles.into_iter().take(self.max_descriptors) {
            let Some(node) = nodes.get_mut(&id) else { continue };
            node.live.handles.insert(number);
            let (access, state) = (files::access(access).or(Err(Error::BadState))?, files::State::Dormant);
            self.handles.insert(number, Handle { node: id, access, identity, state, has_flock: false });
        }
        (self.nodes, self.next_handle) = (Nodes::new(nodes, next_node), next_handle);
        (self.features, self.owner) = (features, owner);
        Ok(())
    }
}

/// The nodes that matter most, with the folders above them. One that could not be told from a later file with
/// its inode is left out.
fn worthiest(nodes: &Nodes) -> BTreeMap<u64, Node> {
    let (mut kept, mut room) = (BTreeMap::new(), NODE_BUDGET);
    let mut ahead = nodes.by_worth();
    ahead.reverse();
    while let Some(id) = ahead.pop().filter(|_| room > 0) {
        let Some(node) = nodes.all.get(&id).filter(|_| !kept.contains_key(&id)) else { continue };
        if node.identity.birth != 0 || !matches!(node.place, Place::Named(_)) {
            room = room
                .saturating_sub(NODE_BYTES + node.names().iter().map(|(_, name)| name.len()).sum::<usize>());
            ahead.extend(node.parents());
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

        let State { volumes, features, owner, nodes, next_node, handles, next_handle } = state;
        assert_eq!((&*volumes[0], features, owner, next_node, next_handle), ("v", 7, (8, 9), 19, 2));
        assert!(matches!((&nodes[&16].place, &nodes[&18].place), (Place::Root, Place::SharedFile)));
        let (file, identity) = (&nodes[&17], Identity { device: 0, inode: 4, birth: 5 });
        assert_eq!((file.identity, file.is_folder, file.lookups), (identity, false, 6));
        assert_eq!(file.names(), [(16, b"f".to_vec().into())]);
        assert_eq!(handles[&1], (17, 2, identity));
    }
}
