//! An image in the making.

use std::io::Read;

use thawbox_store::{Blobs, Draft};

use crate::Error;
use crate::archive::{self, Kind};
use crate::budget::{Budget, Limit};
use crate::erofs::Writer;
use crate::tree::Tree;

pub struct Assembly<'a> {
    pub tree: Tree,
    pub writer: Writer<'a>,
    pub budget: Budget,
}

impl<'a> Assembly<'a> {
    pub fn new(draft: &'a Draft, budget: Budget) -> Self {
        Self { tree: Tree::new(), writer: Writer::new(draft), budget }
    }

    /// Lays an uncompressed tar stream over what is there.
    pub fn unpack(&mut self, stream: impl Read, kind: Kind) -> Result<(), Error> {
        match archive::unpack(stream, kind, &mut self.tree, &mut self.writer, &self.budget) {
            Err(Error::Archive(cause)) => {
                Err(cause.downcast::<Limit>().map_or_else(Error::Archive, Error::Limit))
            }
            result => result,
        }
    }

    /// Completes the image. If files were removed or replaced, it does so in a new draft that lacks their data.
    pub fn finish(mut self, blobs: &Blobs) -> Result<Option<Draft>, Error> {
        if !self.writer.has_unused_data(&mut self.tree) {
            return self.writer.finish(&self.tree).map(|()| None);
        }
        let draft = blobs.draft()?;
        let mut writer = Writer::new(&draft);
        for (first_block, bytes) in self.tree.extents() {
            (*first_block, _) = writer.add_data(self.writer.read_data(*first_block, bytes)?)?;
        }
        writer.finish(&self.tree)?;
        Ok(Some(draft))
    }
}
