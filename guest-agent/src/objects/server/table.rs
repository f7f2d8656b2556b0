//! The files and folders that the kernel knows.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use rustix::io::Errno;
use thawbox_protocol::objects::{Attributes, Entry};

use super::Result;
use super::upload::Staging;

pub const ROOT: u64 = 1;

pub struct Node {
    /// Its folder and its name there, unless it has been removed.
    pub place: Option<(u64, String)>,
    /// How often the kernel has been told of it.
    pub lookups: u64,
    pub is_folder: bool,
    /// Of the object that it is based on. A file that has never been stored has none.
    pub version: Option<String>,
    pub size: u64,
    pub modified: Duration,
    pub attributes: Attributes,
    /// Goes up when someone else replaces the content.
    pub generation: u64,
    /// The generation of the pages that the kernel may have.
    pub cached: u64,
    pub handles: u32,
    pub writers: u32,
    /// Whether it has writes that have not been uploaded.
    pub is_dirty: bool,
    /// Whether it has lost its name because an upload failed. The kernel may still know it by that name.
    pub is_abandoned: bool,
    /// When all this was true, and until when it may be believed.
    pub known: Instant,
    pub expires: Instant,
    pub staging: Arc<Mutex<Staging>>,
}

/// What the host has said about a name.
#[derive(Clone)]
pub struct Sighting {
    pub entry: Entry,
    pub asked: Instant,
    pub expires: Instant,
}

pub struct Table {
    nodes: HashMap<u64, Node>,
    names: BTreeMap<(u64, String), u64>,
    next_id: u64,
    /// When a name was last removed or moved.
    pub rearranged: Instant,
}

impl Node {
    pub fn new(is_folder: bool) -> Self {
        let now = Instant::now();
        Self {
            place: None,
            lookups: 0,
            is_folder,
            version: None,
            size: 0,
            modified: wall_time(),
            attributes: Attributes::default(),
            generation: 0,
            cached: 0,
            handles: 0,
            writers: 0,
            is_dirty: false,
            is_abandoned: false,
            known: now,
            expires: now,
            staging: Arc::default(),
        }
    }

    /// While a file is being written it keeps its version, so that anyone else's write is a conflict.
    pub fn is_pinned(&self) -> bool {
        self.writers > 0 || self.is_dirty
    }

    pub fn note_write(&mut self, size: u64) {
        (self.size, self.is_dirty, self.known) = (size, true, Instant::now());
        (self.modified, self.attributes.modified) = (wall_time(), None);
    }

    fn is_kind_of(&self, entry: &Entry) -> bool {
        match entry {
            Entry::Folder => self.is_folder,
            Entry::File { attributes, .. } => !self.is_folder && attributes.link == self.attributes.link,
        }
    }

    fn update(&mut self, Sighting { entry, asked, expires }: Sighting) {
        (self.known, self.expires) = (asked, expires);
        let Entry::File { version, size, stored, attributes } = entry else { return };
        if self.version.as_ref() != Some(&version) {
            (self.version, self.size, self.modified) = (Some(version), size, stored);
            self.generation += 1;
        }
        (self.modified, self.attributes) = (attributes.modified.unwrap_or(self.modified), attributes);
    }
}

impl Table {
    pub fn new() -> Self {
        let nodes = HashMap::from([(ROOT, Node::new(true))]);
        Self { nodes, names: BTreeMap::new(), next_id: ROOT + 1, rearranged: Instant::now() }
    }

    pub fn node(&mut self, id: u64) -> Result<&mut Node> {
        self.nodes.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn child(&self, parent: u64, name: &str) -> Option<u64> {
        self.names.get(&(parent, name.into())).copied()
    }

    /// The names in a folder that the store does not have yet.
    pub fn unstored(&self, parent: u64) -> Vec<String> {
        let children = self.names.range((parent, String::new())..(parent + 1, String::new()));
        let is_new = |id| self.nodes.get(id).is_some_and(|node| !node.is_folder && node.version.is_none());
        children.filter(|(_, id)| is_new(id)).map(|((_, name), _)| name.clone()).collect()
    }

    /// The files that are open for writing.
    pub fn written(&self) -> Vec<u64> {
        self.nodes.iter().filter(|(_, node)| node.is_pinned()).map(|(id, _)| *id).collect()
    }

    pub fn path(&self, mut id: u64) -> Result<String> {
        let mut names = Vec::new();
        while id != ROOT {
            let (parent, name) =
                self.nodes.get(&id).and_then(|node| node.place.as_ref()).ok_or(Errno::STALE)?;
            names.insert(0, name.as_str());
            id = *parent;
        }
        Ok(names.join("/"))
    }

    pub fn path_in(&self, parent: u64, name: &str) -> Result<String> {
        Ok(if parent == ROOT { name.into() } else { format!("{}/{name}", self.path(parent)?) })
    }

    /// The node for what has been seen under a name. What is known to be newer stands.
    pub fn learn(&mut self, parent: u64, name: &str, sighting: Sighting) -> u64 {
        if let Some((id, node)) = self.child(parent, name).and_then(|id| Some((id, self.nodes.get_mut(&id)?)))
        {
            if node.is_pinned() || node.known > sighting.asked {
                return id;
            } else if node.is_kind_of(&sighting.entry) {
                node.update(sighting);
                return id;
            }
        }
        let mut node = Node::new(sighting.entry == Entry::Folder);
        node.update(sighting);
        self.add(parent, name, node)
    }

    pub fn add(&mut self, parent: u64, name: &str, node: Node) -> u64 {
        let id = self.next_id;
        self.next_id += 1;
        self.nodes.insert(id, node);
        self.attach(id, parent, name);
        id
    }

    /// Gives a node its only name, which any other node loses.
    pub fn attach(&mut self, id: u64, parent: u64, name: &str) {
        self.child(parent, name).into_iter().chain([id]).for_each(|id| self.detach(id));
        if let Some(node) = self.nodes.get_mut(&id) {
            node.place = Some((parent, name.into()));
            self.names.insert((parent, name.into()), id);
        }
    }

    pub fn detach(&mut self, id: u64) {
        if let Some(place) = self.nodes.get_mut(&id).and_then(|node| node.place.take()) {
            self.names.remove(&place);
        }
    }

    /// Programs rely on a folder's time to notice new names in it.
    pub fn touch(&mut self, folder: u64) {
        self.nodes.entry(folder).and_modify(|node| node.modified = wall_time());
    }

    /// Has the files that a move has given new versions follow them. `moved` is the file or folder.
    pub fn follow_versions(&mut self, moved: u64, versions: Vec<(String, String)>) {
        let (versions, now) = (HashMap::<_, _>::from_iter(versions), Instant::now());
        let parent = |id: &u64| Some(self.nodes.get(id)?.place.as_ref()?.0);
        let has_moved = |id: &u64| std::iter::successors(Some(*id), parent).any(|id| id == moved);
        for id in Vec::from_iter(self.nodes.keys().copied().filter(has_moved)) {
            self.nodes.entry(id).and_modify(|node| {
                let new = node.version.as_ref().and_then(|old| versions.get(old)).cloned();
                (node.version, node.known) = (new.or(node.version.take()), now);
            });
        }
    }

    /// Counts one more time that the kernel is told of a node.
    pub fn remember(&mut self, id: u64) {
        self.nodes.entry(id).and_modify(|node| node.lookups += 1);
    }

    pub fn forget(&mut self, id: u64, count: u64) {
        let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT) else { return };
        node.lookups = node.lookups.saturating_sub(count);
        if node.lookups == 0 {
            self.detach(id);
            self.nodes.remove(&id);
        }
    }
}

pub fn wall_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
