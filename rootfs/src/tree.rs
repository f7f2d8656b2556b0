//! A file system's names and attributes, in memory. Files' data is already in the image.

use std::collections::BTreeMap;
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
    Folder(BTreeMap<Vec<u8>, NodeId>),
    File { first_block: u32, bytes: u64 },
    Symlink(Vec<u8>),
    CharacterDevice(Device),
    BlockDevice(Device),
    Fifo,
}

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
        Self { nodes: vec![Node::implied_folder()] }
    }

    /// One more than the highest id.
    pub fn id_limit(&self) -> usize {
        self.nodes.len()
    }

    /// What a folder holds, in the order of the names' bytes.
    pub fn children(&self, id: NodeId) -> impl DoubleEndedIterator<Item = (&[u8], NodeId)> {
        self.entries(id).into_iter().flatten().map(|(name, child)| (name.as_slice(), *child))
    }

    /// Puts `node` in place of whatever is at `path`, except that a folder over a folder keeps the entries.
    pub fn insert(&mut self, path: &[u8], node: Node) -> Result<(), Problem> {
        let place = self.locate(path)?;
        let existing = place.map_or(Some(ROOT), |(folder, name)| self.child(folder, name));
        match existing {
            Some(id) if self[id].is_folder() && node.is_folder() => {
                self.nodes[id].attributes = node.attributes;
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
        self.name(folder, name, target);
        Ok(())
    }

    /// The folder and last name of `path`, or nothing for the root.
    ///
    /// Missing folders are made. Symbolic links on the way lead where they will once the tree is mounted at `/`.
    fn locate<'a>(&mut self, path: &'a [u8]) -> Result<Option<(NodeId, &'a [u8])>, Problem> {
        let mut names = Vec::new();
        for name in names_in(path) {
            if name == b".." {
                names.pop().ok_or(Problem::Climbs)?;
            } else {
                names.push(checked(name)?);
            }
        }
        let Some(last) = names.pop() else { return Ok(None) };

        let mut ahead: Vec<Vec<u8>> = names.into_iter().rev().map(Vec::from).collect();
        let mut trail = Vec::new();
        let mut symlinks = 0;
        while let Some(name) = ahead.pop() {
            if name == b".." {
                trail.pop();
                continue;
            }
            let folder = trail.last().copied().unwrap_or(ROOT);
            let child = self.child(folder, checked(&name)?);
            let child = child.unwrap_or_else(|| self.add(folder, &name, Node::implied_folder()));
            match &self[child].content {
                Content::Folder(_) => trail.push(child),
                Content::Symlink(_) if symlinks == MAX_SYMLINKS => return Err(Problem::LinkLoop),
                Content::Symlink(target) => {
                    symlinks += 1;
                    if target.starts_with(b"/") {
                        trail.clear();
                    }
                    ahead.extend(names_in(target).rev().map(Vec::from));
                }
                _ => return Err(Problem::NotInFolder),
            }
        }
        Ok(Some((trail.pop().unwrap_or(ROOT), last)))
    }

    fn entries(&self, id: NodeId) -> Option<&BTreeMap<Vec<u8>, NodeId>> {
        if let Content::Folder(entries) = &self[id].content { Some(entries) } else { None }
    }

    fn child(&self, folder: NodeId, name: &[u8]) -> Option<NodeId> {
        self.entries(folder)?.get(name).copied()
    }

    fn add(&mut self, folder: NodeId, name: &[u8], node: Node) -> NodeId {
        let id = self.nodes.len();
        self.nodes.push(node);
        self.name(folder, name, id);
        id
    }

    fn name(&mut self, folder: NodeId, name: &[u8], id: NodeId) {
        let Content::Folder(entries) = &mut self.nodes[folder].content else {
            unreachable!("paths are only followed into folders")
        };
        entries.insert(name.to_vec(), id);
    }
}

fn names_in(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

fn checked(name: &[u8]) -> Result<&[u8], Problem> {
    if name.len() > MAX_NAME_BYTES || name.contains(&0) { Err(Problem::BadName) } else { Ok(name) }
}
