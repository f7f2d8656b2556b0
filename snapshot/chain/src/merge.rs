//! Merging the newest layers of a chain, which drops the pages that later layers have replaced.

use thawbox_snapshot::{Error, PAGE, block_pages};
use thawbox_store::{Blob, Blobs, Durability};

use crate::bitmap::Bitmap;
use crate::{Chain, LayerWriter};

impl Chain {
    /// The oldest layer from which on a merge is worth its writes, if there is one.
    ///
    /// That is once half as many pages are dead as are live, so a merge never writes more than twice what it frees.
    /// The first `shared` layers belong to other snapshots too, and a merge frees nothing of them while those exist.
    /// They are only included if the chain would otherwise be more than twice its content.
    pub fn merge_start(&self, shared: usize) -> Option<usize> {
        let mut live = vec![0; self.layers.len()];
        let mut dead = live.clone();
        for block in self.blocks() {
            let mut covered = Bitmap::default();
            for (index, layer) in self.layers.iter().enumerate().rev() {
                let (changed, discarded) = layer.bitmaps(block);
                live[index] += (changed & !covered).count();
                dead[index] += (changed & covered).count();
                covered = covered | changed | discarded;
            }
        }
        let from = |counts: &[u64], start: usize| counts[start..].iter().sum::<u64>();
        let own = (shared..self.layers.len()).find(|start| 2 * from(&dead, *start) > from(&live, *start));
        let dead_afterwards = from(&dead, 0) - own.map_or(0, |start| from(&dead, start));
        if dead_afterwards > from(&live, 0) { Some(0) } else { own }
    }

    /// Stores one layer that can take the place of all from `start` on, unless together they change nothing.
    pub fn merge(&self, start: usize, blobs: &Blobs, durability: Durability) -> Result<Option<Blob>, Error> {
        let mut writer = LayerWriter::new(blobs, self.bytes, durability)?;
        let mut content = Vec::new();
        for block in self.blocks() {
            let diff = self.diff(block, start..self.layers.len());
            content.clear();
            self.prefetch(diff.changed.iter().copied())?;
            self.read(&diff.changed, &mut content)?;
            let mut changed = diff.changed.iter().zip(content.as_chunks::<PAGE>().0).peekable();
            for (page, number) in (0..).zip(block_pages(block)) {
                if let Some((_, content)) = changed.next_if(|(packed, _)| packed.page == page) {
                    writer.change(number, content)?;
                } else if diff.zeroed.contains(page) {
                    writer.discard(number..number + 1)?;
                }
            }
        }
        writer.finish()
    }
}
