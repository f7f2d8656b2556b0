//! A file system's names and attributes, in memory. Files' data is already in the image.

mod whiteouts;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use crate::Problem;

const MAX_NAME_BYTES: usize = 255;
/// As many as Linux follows in one lookup.
const MAX_SYMLINKS: usize = 40;

pub type NodeId = usize;
pub const ROOT: NodeId = 0;

/// Nodes that lose their last name stay here, but no walk from the root finds them.
pub struct Tree {
    nodes: Vec<Node>,
    /// The number of the layer that is being applied.
    layer: usize,
    /// Folders that hold nothing of the layers below it any more.
    cleared: BTreeSet<NodeId>,
}

pub struct Node {
    pub attributes: Attributes,
    pub content: Content,
}

#[derive(Default)]
pub struct Attributes {
    /// With the setuid, setgid and sticky bits, without the file type.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

pub enum Content {
    Folder(BTreeMap<Vec<u8>, Entry>),
    File { first_block: u32, bytes: u64 },
    Symlink(Vec<u8>),
    CharacterDevice(Device),
    BlockDevice(Device),
    Fifo,
}

/// What a name in a folder stands for.
#[derive(Clone, Copy)]
pub struct Entry {
    id: NodeId,
    /// The last layer that had this name, or a path through it.
    layer: usize,
}

/// One name of a path without symbolic links, and what is there.
type Step = (Vec<u8>, Option<NodeId>);

#[derive(Clone, Copy)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

impl Node {
    /// A folder that a path implies and nothing has described.
    fn implied_folder() -> Self {
        let attributes = Attributes { permissions: 0o755, ..Attributes::default() };
        Self { attributes, content: Content::Folder(BTreeMap::new()) }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.content, Content::Folder(_))
    }
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl Tree {
    pub fn new() -> Self {
        Self { nodes: vec![Node::implied_folder()], layer: 0, cleared: BTreeSet::new() }
    }

    /// From now on, whiteouts apply to all that the tree holds so far.
    pub fn begin_layer(&mut self) {
        self.layer += 1;
        self.cleared.clear();
    }

    /// One more than the highest id.
    pub fn id_limit(&self) -> usize {
        self.nodes.len()
    }

    /// What a folder holds, in the order of the names' bytes.
    pub fn children(&self, id: NodeId) -> impl DoubleEndedIterator<Item = (&[u8], NodeId)> {
        self.entries(id).into_iter().flatten().map(|(name, child)| (name.as_slice(), child.id))
    }

    /// What opening `path` would reach.
    pub fn find(&self, path: &[u8]) -> Option<&Node> {
        Some(&self[end_of(&self.resolve(&normalize(path).ok()?, |_| true).ok()?)?])
    }

    /// The first block and the length of each file that still has a name, in the order of their making.
    pub fn extents(&mut self) -> impl Iterator<Item = (&mut u32, u64)> {
        let mut named = vec![false; self.nodes.len()];
        let mut pending = vec![ROOT];
        while let Some(id) = pending.pop() {
            named[id] = true;
            pending.extend(self.children(id).map(|(_, child)| child));
        }
        self.nodes.iter_mut().zip(named).filter_map(|(node, named)| match &mut node.content {
            Content::File { first_block, bytes } if named => Some((first_block, *bytes)),
            _ => None,
        })
    }

    /// Makes the folders of `path` that are missing.
    pub fn make_folder(&mut self, path: &[u8]) -> Result<(), Problem> {
        self.enter(&normalize(path)?).map(drop)
    }

    /// Puts `node` in place of whatever is at `path`, except that a folder over a folder keeps the entries.
    pub fn insert(&mut self, path: &[u8], node: Node) -> Result<(), Problem> {
        let place = self.locate(path)?;
        let existing = place.map_or(Some(ROOT), |(folder, name)| self.child(folder, name));
        match existing {
            Some(id) if self[id].is_folder() && node.is_folder() => {
                self.nodes[id].attributes = node.attributes;
                if let Some((folder, name)) = place {
                    self.set_entry(folder, name, id);
                }
            }
            _ => {
                let (folder, name) = place.ok_or(Problem::RootNotFolder)?;
                self.add(folder, name, node);
            }
        }
        Ok(())
    }

    /// Makes `path` another name for what is at `target` now.
    pub fn hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<(), Problem> {
        let target = self.locate(target)?.and_then(|(folder, name)| self.child(folder, name));
        let target = target.filter(|&id| !self[id].is_folder()).ok_or(Problem::BadHardLink)?;
        let (folder, name) = self.locate(path)?.ok_or(Problem::RootNotFolder)?;
        self.set_entry(folder, name, target);
        Ok(())
    }

    /// The folder and last name of `path`, or nothing for the root.
    fn locate<'a>(&mut self, path: &'a [u8]) -> Result<Option<(NodeId, &'a [u8])>, Problem> {
        let names = normalize(path)?;
        let Some((last, parents)) = names.split_last() else { return Ok(None) };
        Ok(Some((self.enter(parents)?, last)))
    }

    /// The folder that `names` lead to. Missing folders are made.
    fn enter(&mut self, names: &[&[u8]]) -> Result<NodeId, Problem> {
        let mut folder = ROOT;
        for (name, child) in self.resolve(names, |_| true)? {
            folder = match child {
                Some(child) if !self[child].is_folder() => return Err(Problem::NotInFolder),
                Some(child) => {
                    self.set_entry(folder, &name, child);
                    child
                }
                None => self.add(folder, &name, Node::implied_folder()),
            };
        }
        Ok(folder)
    }

    /// Replaces the symbolic links that `follow` accepts. They lead where they will once the tree is at `/`.
    fn resolve(&self, names: &[&[u8]], follow: impl Fn(Entry) -> bool) -> Result<Vec<Step>, Problem> {
        let mut pending: Vec<&[u8]> = names.iter().rev().copied().collect();
        let mut resolved = Vec::new();
        let mut symlinks = 0;
        while let Some(name) = pending.pop() {
            let folder = end_of(&resolved);
            if folder.is_some_and(|id| !self[id].is_folder()) {
                return Err(Problem::NotInFolder);
            }
            if name == b".." {
                resolved.pop();
                continue;
            }
            let entry = folder.and_then(|folder| self.entry(folder, name));
            match entry.filter(|&entry| follow(entry)).map(|entry| &self[entry.id].content) {
                Some(Content::Symlink(_)) if symlinks == MAX_SYMLINKS => return Err(Problem::LinkLoop),
                Some(Content::Symlink(target)) => {
                    symlinks += 1;
                    if target.starts_with(b"/") {
                        resolved.clear();
                    }
                    pending.extend(names_in(target).rev());
                }
                _ => resolved.push((checked(name)?.to_vec(), entry.map(|entry| entry.id))),
            }
        }
        Ok(resolved)
    }

    fn entries(&self, id: NodeId) -> Option<&BTreeMap<Vec<u8>, Entry>> {
        if let Content::Folder(entries) = &self[id].content { Some(entries) } else { None }
    }

    fn entry(&self, folder: NodeId, name: &[u8]) -> Option<Entry> {
        self.entries(folder)?.get(name).copied()
    }

    fn child(&self, folder: NodeId, name: &[u8]) -> Option<NodeId> {
        Some(self.entry(folder, name)?.id)
    }

    fn add(&mut self, folder: NodeId, name: &[u8], node: Node) -> NodeId {
        let id = self.nodes.len();
        self.nodes.push(node);
        self.set_entry(folder, name, id);
        id
    }

    fn set_entry(&mut self, folder: NodeId, name: &[u8], id: NodeId) {
        let Content::Folder(entries) = &mut self.nodes[folder].content else {
            unreachable!("paths are only followed into folders")
        };
        entries.insert(name.to_vec(), Entry { id, layer: self.layer });
    }
}

fn end_of(resolved: &[Step]) -> Option<NodeId> {
    resolved.last().map_or(Some(ROOT), |step| step.1)
}

/// The names of `path`, without `.` and `..`.
fn normalize(path: &[u8]) -> Result<Vec<&[u8]>, Problem> {
    let mut names = Vec::new();
    for name in names_in(path) {
        if name == b".." {
            names.pop().ok_or(Problem::Climbs)?;
        } else {
            names.push(checked(name)?);
        }
    }
    Ok(names)
}

fn names_in(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

fn checked(name: &[u8]) -> Result<&[u8], Problem> {
    if name.len() > MAX_NAME_BYTES || name.contains(&0) { Err(Problem::BadName) } else { Ok(name) }
}
