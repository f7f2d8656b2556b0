//! Layers read as one disk.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use thawbox_store::Blob;

use crate::layer::{CHUNK_PAGES, Index, Layer};
use crate::{Error, PAGE, Page, Pages};

/// Layers, oldest first. A page that none of them holds is zero. Nothing is read until it is needed, so the
/// depth of a stack costs a start no more than opening its files.
pub struct LayerStack {
    layers: Vec<Blob>,
    map: Option<PageMap>,
    /// The layer and the number of the chunk that `chunk` holds.
    cached: Option<(usize, u64)>,
    chunk: Vec<u8>,
}

/// Where each page that is not zero lies.
#[derive(Default)]
struct PageMap {
    indexes: Vec<Index>,
    /// By first page.
    extents: BTreeMap<u64, Extent>,
}

#[derive(Clone, Copy)]
struct Extent {
    end: u64,
    layer: usize,
    /// The place of its first page among the layer's packed pages.
    slot: u64,
}

impl LayerStack {
    /// Opens the layers at `paths`, oldest first.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self, Error> {
        paths.iter().map(|path| Layer::open(path.as_ref())).collect::<Result<_, _>>().map(Self::of)
    }

    /// These layers, oldest first.
    pub fn of(layers: Vec<Blob>) -> Self {
        Self { layers, map: None, cached: None, chunk: Vec::new() }
    }

    /// The pages that are not zero.
    pub fn stored(&mut self) -> Result<Pages, Error> {
        let map = PageMap::load(&mut self.map, &self.layers)?;
        Ok(map.extents.iter().map(|(start, extent)| *start..extent.end).collect())
    }

    /// Reads and verifies page `number`.
    pub fn read(&mut self, number: u64, page: &mut Page) -> Result<(), Error> {
        let map = PageMap::load(&mut self.map, &self.layers)?;
        let Some((layer, slot)) = map.find(number) else {
            page.fill(0);
            return Ok(());
        };
        let wanted = (layer, slot / CHUNK_PAGES);
        if self.cached != Some(wanted) {
            self.cached = None;
            map.indexes[layer].read_chunk(&self.layers[layer], wanted.1, &mut self.chunk)?;
            self.cached = Some(wanted);
        }
        *page = self.chunk.as_chunks::<PAGE>().0[(slot % CHUNK_PAGES) as usize];
        Ok(())
    }
}

impl PageMap {
    fn load<'a>(map: &'a mut Option<Self>, layers: &[Blob]) -> Result<&'a Self, Error> {
        if map.is_none() {
            let mut loaded = Self::default();
            for layer in layers {
                loaded.push(Index::read(layer)?);
            }
            *map = Some(loaded);
        }
        Ok(map.get_or_insert_default())
    }

    fn push(&mut self, index: Index) {
        for run in index.discarded.runs() {
            self.clear(run);
        }
        let mut slot = 0;
        for run in index.changed.runs() {
            self.clear(run.clone());
            self.extents.insert(run.start, Extent { end: run.end, layer: self.indexes.len(), slot });
            slot += run.end - run.start;
        }
        self.indexes.push(index);
    }

    fn clear(&mut self, run: Range<u64>) {
        while let Some((&start, &extent)) = self.extents.range(..run.end).next_back()
            && extent.end > run.start
        {
            self.extents.remove(&start);
            if start < run.start {
                self.extents.insert(start, Extent { end: run.start, ..extent });
            }
            if extent.end > run.end {
                self.extents.insert(run.end, Extent { slot: extent.slot + (run.end - start), ..extent });
            }
        }
    }

    fn find(&self, page: u64) -> Option<(usize, u64)> {
        let (start, extent) = self.extents.range(..=page).next_back()?;
        (page < extent.end).then(|| (extent.layer, extent.slot + (page - start)))
    }
}
