//! Builds an image from tar streams or from a folder.

use std::io::Read;

use thawbox_store::{AtomicFile, Blobs};

use crate::Error;
use crate::archive::{self, TarKind};
use crate::budget::{Budget, Limit};
use crate::erofs::Writer;
use crate::tree::Tree;

pub struct ImageBuilder<'a> {
    pub tree: Tree,
    pub writer: Writer<'a>,
    pub budget: Budget,
}

impl<'a> ImageBuilder<'a> {
    pub fn new(output: &'a AtomicFile, budget: Budget) -> Self {
        Self { tree: Tree::new(), writer: Writer::new(output), budget }
    }

    /// Applies an uncompressed tar stream on top of what the image holds.
    pub fn unpack(&mut self, stream: impl Read, kind: TarKind) -> Result<(), Error> {
        match archive::unpack(stream, kind, &mut self.tree, &mut self.writer, &self.budget) {
            Err(Error::Archive(cause)) => {
                Err(cause.downcast::<Limit>().map_or_else(Error::Archive, Error::Limit))
            }
            result => result,
        }
    }

    /// Completes the image. If files were removed or replaced, it returns a compacted copy without their data.
    pub fn finish(mut self, blobs: &Blobs) -> Result<Option<AtomicFile>, Error> {
        if !self.writer.has_unused_data(&mut self.tree) {
            return self.writer.finish(&self.tree).map(|()| None);
        }
        let output = blobs.new_file()?;
        let mut writer = Writer::new(&output);
        for (first_block, bytes) in self.tree.extents() {
            (*first_block, _) = writer.add_data(self.writer.read_data(*first_block, bytes)?)?;
        }
        writer.finish(&self.tree)?;
        Ok(Some(output))
    }
}
