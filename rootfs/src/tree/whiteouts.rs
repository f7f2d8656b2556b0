//! The names by which a layer removes things from the layers below it.
//!
//! A whiteout spares what its own layer holds, whichever of the two comes first in the archive.

use super::{Content, NodeId, Tree, end_of, normalize};
use crate::Problem;

const PREFIX: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

impl Tree {
    /// Does what `path` asks for if it is a whiteout, and says whether it is.
    pub fn apply_whiteout(&mut self, path: &[u8]) -> Result<bool, Problem> {
        let names = normalize(path)?;
        let Some((&last, parents)) = names.split_last() else { return Ok(false) };
        let Some(name) = last.strip_prefix(PREFIX) else { return Ok(false) };
        // A layer that puts a link in a folder's place may go on to remove what the folder held.
        let resolved = self.resolve(parents, |link| link.layer < self.layer);
        match resolved.ok().and_then(|resolved| end_of(&resolved)) {
            Some(folder) if last == OPAQUE => self.clear(folder),
            Some(folder) => self.remove(folder, name),
            None => {}
        }
        Ok(true)
    }

    fn remove(&mut self, folder: NodeId, name: &[u8]) {
        let Content::Folder(entries) = &mut self.nodes[folder].content else { return };
        match entries.get(name).copied() {
            Some(entry) if entry.layer == self.layer => self.clear(entry.id),
            _ => drop(entries.remove(name)),
        }
    }

    /// Removes all that lower layers put under `folder`.
    fn clear(&mut self, folder: NodeId) {
        let mut pending = vec![folder];
        while let Some(id) = pending.pop() {
            if let Content::Folder(entries) = &mut self.nodes[id].content
                && self.cleared.insert(id)
            {
                entries.retain(|_, entry| entry.layer == self.layer);
                pending.extend(entries.values().map(|entry| entry.id));
            }
        }
    }
}
