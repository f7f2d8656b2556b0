//! Sets the changes against the share, and decides what the patch adds, alters, deletes and leaves out.

use std::io::Write;
use std::path::Path;

use crate::blob::{Blob, Mode};
use crate::changes::{Changes, Put};
use crate::folder::{Folder, Leaf, Node};
use crate::format::Patch;
use crate::policy::Policy;
use crate::{Error, Summary, shown};

const MAX_EXAMPLES: usize = 5;

pub fn write(
    changes: &Changes,
    folder: &Folder,
    policy: &Policy,
    output: impl Write,
) -> Result<Summary, Error> {
    let mut comparison =
        Comparison { changes, folder, policy, patch: Patch::new(output), summary: Summary::default() };
    // The latest tree of the share to be swept. All the changes under it follow in one run.
    let mut swept: Option<&Path> = None;
    for (path, put) in changes.iter() {
        if !policy.is_shared(path) {
            if put.is_some() {
                comparison.leave_out(path);
            }
            continue;
        }
        let (place, node) = folder.find(path)?;
        if put.is_none() && place != path {
            continue;
        }
        if !swept.is_some_and(|root| place.starts_with(root)) {
            comparison.sweep(place, &node)?;
            swept = Some(place);
        }
        match (put, &node) {
            (None, _) => {}
            (Some(put), Node::Leaf(leaf)) if place == path => comparison.replace(path, leaf, put)?,
            (Some(put), _) if comparison.gives_way(place, &node, true)? => comparison.put(path, None, put)?,
            (Some(_), _) => comparison.leave_out(path),
        }
    }
    comparison.patch.finish()?;
    Ok(comparison.summary)
}

struct Comparison<'a, W: Write> {
    changes: &'a Changes,
    folder: &'a Folder,
    policy: &'a Policy<'a>,
    patch: Patch<W>,
    summary: Summary,
}

impl<W: Write> Comparison<'_, W> {
    /// Deletes the files and links at and under `path`, except where the guest has one too.
    fn sweep(&mut self, path: &Path, node: &Node) -> Result<(), Error> {
        match node {
            Node::Absent => {}
            Node::Folder => {
                for name in self.folder.list(path)? {
                    let child = path.join(name);
                    if let (place, node) = self.folder.find(&child)?
                        && place == child
                    {
                        self.sweep(&child, &node)?;
                    }
                }
            }
            _ if self.changes.puts(path) => {}
            Node::Leaf(leaf) if self.policy.allows(path, leaf.mode) => {
                self.patch.delete(path, &read(path, leaf)?)?;
                self.summary.files += 1;
            }
            Node::Leaf(_) | Node::Fixed => self.leave_out(path),
        }
        Ok(())
    }

    /// Whether git can put something at `path` once it is swept. If it cannot, it fails with the patch half
    /// applied. It removes the folders that it empties, and an empty one only if that is the `top` of the tree.
    fn gives_way(&self, path: &Path, node: &Node, top: bool) -> Result<bool, Error> {
        match node {
            Node::Absent => Ok(true),
            Node::Fixed => Ok(false),
            Node::Leaf(leaf) => Ok(self.policy.allows(path, leaf.mode)),
            Node::Folder => {
                let names = self.folder.list(path)?;
                for child in names.iter().map(|name| path.join(name)) {
                    if !self.gives_way(&child, &self.folder.find(&child)?.1, false)? {
                        return Ok(false);
                    }
                }
                Ok(top || !names.is_empty())
            }
        }
    }

    fn replace(&mut self, path: &Path, leaf: &Leaf, put: &Put) -> Result<(), Error> {
        let allowed = self.policy.allows(path, leaf.mode);
        if !allowed && (leaf.mode, leaf.size) != (put.mode, put.size) {
            self.leave_out(path);
            return Ok(());
        }
        let old = read(path, leaf)?;
        match (old.mode, old.id) == (put.mode, put.id) {
            true => {}
            false if allowed => self.put(path, Some(old), put)?,
            false => self.leave_out(path),
        }
        Ok(())
    }

    fn put(&mut self, path: &Path, mut old: Option<Blob>, put: &Put) -> Result<(), Error> {
        let Some(content) = self.changes.content(put) else {
            self.leave_out(path);
            return Ok(());
        };
        // To git, a change between file and link is a deletion and then a creation.
        if let Some(old) = old.take_if(|old| (old.mode == Mode::Link) != (put.mode == Mode::Link)) {
            self.patch.delete(path, &old)?;
        }
        self.summary.files += 1;
        self.patch.put(path, old.as_ref(), put, content)
    }

    fn leave_out(&mut self, path: &Path) {
        self.summary.left_out += 1;
        if self.summary.left_out_examples.len() < MAX_EXAMPLES {
            self.summary.left_out_examples.push(shown(path));
        }
    }
}

fn read(path: &Path, leaf: &Leaf) -> Result<Blob, Error> {
    leaf.read().map_err(|error| Error::base(path, error))
}
