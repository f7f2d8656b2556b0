//! The files and folders that the kernel knows.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::iter::successors;
use std::time::Instant;

use rustix::io::Errno;
use thawbox_guest_protocol::s3::Entry;

use super::failures::{Conflict, Failure};
use super::node::{LocalAttributes, LookupResult, Node, wall_time};
use crate::fuse::Result;

pub const ROOT: u64 = 1;
/// The most nodes with a mode, an owner or a time that only this sandbox sees. Each stays in memory.
const MAX_LOCAL: usize = 100_000;

pub struct Table {
    nodes: HashMap<u64, Node>,
    names: BTreeMap<(u64, String), u64>,
    next_id: u64,
    /// The nodes whose [`LocalAttributes`] is not the default.
    with_local: HashSet<u64>,
    /// The files whose last upload has failed.
    pub failures: BTreeMap<u64, Failure>,
    /// The latest conflicts, oldest first.
    pub conflicts: VecDeque<Conflict>,
    /// When a name was last removed or moved.
    pub last_removal_or_move: Instant,
    /// When the guest was last restored.
    pub restored_at: Instant,
    /// Whether process 1 has given up the mount.
    pub is_dropped: bool,
}

impl Table {
    pub fn new() -> Self {
        Self {
            nodes: HashMap::from([(ROOT, Node::new(true))]),
            names: BTreeMap::new(),
            next_id: ROOT + 1,
            with_local: HashSet::new(),
            failures: BTreeMap::new(),
            conflicts: VecDeque::new(),
            last_removal_or_move: Instant::now(),
            restored_at: Instant::now(),
            is_dropped: false,
        }
    }

    pub fn node(&mut self, id: u64) -> Result<&mut Node> {
        self.nodes.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn child(&self, parent: u64, name: &str) -> Option<u64> {
        self.names.get(&(parent, name.into())).copied()
    }

    /// The names in a folder that the store may not have.
    pub fn unstored(&self, parent: u64) -> Vec<String> {
        let is_new = |node: &Node| node.is_dirty() || (!node.is_folder && node.version.is_none());
        let is_new = |id| self.nodes.get(&id).is_some_and(is_new);
        self.children(parent).filter(|(_, id)| is_new(*id)).map(|(name, _)| name.into()).collect()
    }

    fn children(&self, parent: u64) -> impl Iterator<Item = (&str, u64)> {
        let children = self.names.range((parent, String::new())..(parent + 1, String::new()));
        children.map(|((_, name), id)| (name.as_str(), *id))
    }

    pub fn select(&self, is_wanted: impl Fn(&Node) -> bool) -> Vec<u64> {
        self.nodes.iter().filter(|(_, node)| is_wanted(node)).map(|(id, _)| *id).collect()
    }

    /// Whether the node `id` is `outer`, or is somewhere below it.
    fn is_within(&self, id: u64, outer: u64) -> bool {
        successors(Some(id), |id| Some(self.nodes.get(id)?.dentry.as_ref()?.0)).any(|id| id == outer)
    }

    /// Whether a file below this folder is being written, or has unsent writes.
    pub fn holds_written(&self, folder: u64) -> bool {
        self.children(folder).next().is_some()
            && self.nodes.iter().any(|(id, node)| node.is_pinned() && self.is_within(*id, folder))
    }

    /// Whether the upload of a file below this folder has failed.
    pub fn holds_failure(&self, folder: u64) -> bool {
        self.failures.keys().any(|id| self.is_within(*id, folder))
    }

    /// Fails if there is no room to remember `local` for this node, or for a new one.
    pub fn check_room(&self, id: Option<u64>, local: LocalAttributes) -> Result<()> {
        let is_new =
            local != LocalAttributes::default() && id.is_none_or(|id| !self.with_local.contains(&id));
        if is_new && self.with_local.len() >= MAX_LOCAL { Err(Errno::NOSPC) } else { Ok(()) }
    }

    pub fn set_local(&mut self, id: u64, local: LocalAttributes) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.local = local;
        if local == LocalAttributes::default() {
            self.with_local.remove(&id);
        } else {
            self.with_local.insert(id);
        }
    }

    pub fn path(&self, mut id: u64) -> Result<String> {
        let mut names = Vec::new();
        while id != ROOT {
            let (parent, name) =
                self.nodes.get(&id).and_then(|node| node.dentry.as_ref()).ok_or(Errno::STALE)?;
            names.insert(0, name.as_str());
            id = *parent;
        }
        Ok(names.join("/"))
    }

    pub fn path_in(&self, parent: u64, name: &str) -> Result<String> {
        Ok(if parent == ROOT { name.into() } else { format!("{}/{name}", self.path(parent)?) })
    }

    /// Returns the node for a name that has been looked up. A node with newer information is left as it is.
    pub fn merge_lookup(&mut self, parent: u64, name: &str, mut result: LookupResult) -> u64 {
        if result.asked < self.restored_at {
            result.expires = result.asked;
        }
        let mut new = Node::new(result.entry == Entry::Folder);
        if let Some((id, node)) = self.child(parent, name).and_then(|id| Some((id, self.nodes.get_mut(&id)?)))
        {
            if node.is_pinned() || node.verified_at > result.asked {
                return id;
            } else if !node.is_kind_of(&result.entry) {
                if self.holds_written(id) {
                    return id;
                }
            } else if node.handles == 0 || node.has_version_of(&result.entry) {
                node.update(result);
                return id;
            } else {
                // All readers of a node share its pages, so a version that comes while it is open gets a new one.
                new.local = node.local;
            }
            self.make_stale(id);
        }
        new.update(result);
        self.add(parent, name, new)
    }

    pub fn add(&mut self, parent: u64, name: &str, node: Node) -> u64 {
        let id = self.next_id;
        let local = node.local;
        self.next_id += 1;
        self.nodes.insert(id, node);
        self.set_local(id, local);
        self.attach(id, parent, name);
        id
    }

    /// Gives a node its only name, which any other node loses.
    pub fn attach(&mut self, id: u64, parent: u64, name: &str) {
        if let Some(other) = self.child(parent, name).filter(|other| *other != id) {
            self.detach(other);
        }
        let dentry = (parent, name.to_owned());
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if let Some(old) = node.dentry.replace(dentry.clone()) {
            self.names.remove(&old);
        }
        self.names.insert(dentry, id);
    }

    /// Takes a node's name away, and those of all below it. Their unsent writes go with them.
    pub fn detach(&mut self, id: u64) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            pending.extend(self.children(id).map(|(_, child)| child));
            self.failures.remove(&id);
            if let Some(dentry) = self.nodes.get_mut(&id).and_then(|node| node.dentry.take()) {
                self.names.remove(&dentry);
            }
            if self.nodes.get(&id).is_some_and(|node| node.lookups == 0) {
                self.nodes.remove(&id);
                self.with_local.remove(&id);
            }
        }
    }

    /// Detaches a node whose name now belongs to what someone else has stored.
    pub fn make_stale(&mut self, id: u64) {
        self.nodes.entry(id).and_modify(|node| node.is_stale = true);
        self.detach(id);
    }

    /// Programs rely on a folder's time to notice new names in it.
    pub fn touch(&mut self, folder: u64) {
        self.nodes.entry(folder).and_modify(|node| node.modified = wall_time());
    }

    /// Records the new versions that a move has given to files. `moved` is the file or folder.
    pub fn follow_versions(&mut self, moved: u64, versions: Vec<(String, String)>) {
        let versions = HashMap::<_, _>::from_iter(versions);
        let now = Instant::now();
        for id in Vec::from_iter(self.nodes.keys().copied().filter(|id| self.is_within(*id, moved))) {
            self.nodes.entry(id).and_modify(|node| {
                let new = node.version.as_ref().and_then(|old| versions.get(old)).cloned();
                node.version = new.or(node.version.take());
                node.verified_at = now;
            });
        }
    }

    /// Raises the FUSE lookup count.
    pub fn add_lookup(&mut self, id: u64) {
        self.nodes.entry(id).and_modify(|node| node.lookups += 1);
    }

    /// Lowers the lookup count. A node that the kernel no longer knows is dropped, and then the folders above it,
    /// unless they hold something that the store lacks.
    pub fn forget(&mut self, mut id: u64, count: u64) {
        self.nodes.entry(id).and_modify(|node| node.lookups = node.lookups.saturating_sub(count));
        while let Some(node) = self.nodes.get(&id).filter(|node| id != ROOT && node.lookups == 0) {
            let is_needed =
                node.is_dirty() || self.with_local.contains(&id) || self.children(id).next().is_some();
            let parent = node.dentry.as_ref().map(|(parent, _)| *parent);
            if is_needed && parent.is_some() {
                return;
            }
            self.detach(id);
            id = parent.unwrap_or(ROOT);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::node::Unsent;
    use super::*;

    fn lookup_result(version: &str) -> LookupResult {
        let entry = Entry::File {
            version: version.into(),
            size: 1,
            stored: Duration::ZERO,
            attributes: Default::default(),
        };
        LookupResult { entry, asked: Instant::now(), expires: Instant::now() + Duration::from_secs(3600) }
    }

    #[test]
    fn what_the_store_lacks_outlasts_the_kernels_memory_with_its_folders() {
        let mut table = Table::new();
        let folder = table.add(ROOT, "folder", Node::new(true));
        let unsent = table.add(folder, "unsent", Node { unsent: Unsent::Writes, ..Node::new(false) });
        let private = table.merge_lookup(folder, "private", lookup_result("1"));
        let plain = table.merge_lookup(folder, "plain", lookup_result("1"));
        table.set_local(private, LocalAttributes { mode: Some(0o600), ..LocalAttributes::default() });
        for id in [unsent, private, plain, folder] {
            table.forget(id, 0);
        }
        assert_eq!(table.path(unsent).unwrap(), "folder/unsent");
        assert_eq!([table.child(folder, "private"), table.child(folder, "plain")], [Some(private), None]);
        assert_eq!(table.merge_lookup(ROOT, "folder", lookup_result("now a file")), folder);

        table.detach(private);
        table.node(unsent).unwrap().unsent = Unsent::Nothing;
        table.forget(unsent, 0);
        assert_eq!((table.select(|_| true), table.names.len(), table.with_local.len()), (vec![ROOT], 0, 0));
    }

    #[test]
    fn an_answer_from_before_a_restore_is_not_cached() {
        let mut table = Table::new();
        let mut early = lookup_result("1");
        early.asked = table.restored_at;
        table.restored_at += Duration::from_nanos(1);
        let id = table.merge_lookup(ROOT, "file", early);
        assert!(table.nodes[&id].expires < table.restored_at);
    }
}
