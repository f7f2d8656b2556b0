//! What a sandbox has written over a copy-on-write volume.

use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use thawbox_machine::unblock;
use thawbox_patch::{Base, write_patch};
use thawbox_protocol::agent::Op;

use super::Sandbox;
use crate::{Error, Patched, Volume};

impl Sandbox {
    /// Writes a patch that `git apply` takes in the source of the copy-on-write volume at `target`, and that
    /// makes it as the guest sees it. `target` may be left out if there is only one such volume.
    pub async fn diff(
        &self,
        target: Option<&Path>,
        output: impl Write + Send + 'static,
    ) -> Result<Patched, Error> {
        let volume = self.cow_volume(target).await?;
        let (stream, _hang_up) = self.open_transfer(Op::Changes(volume.share_name())).await?;
        let write = move || {
            let ((folder, only), mut output) = (volume.folder_and_file(), BufWriter::new(output));
            let base =
                Base { folder, only, protected: &[&volume.hide[..], &volume.read_only_paths].concat() };
            let summary = write_patch(&mut BufReader::new(stream), &base, &mut output)?;
            output.flush().map_err(thawbox_patch::Error::Output).map(|()| summary)
        };
        match unblock(write).await {
            Err(thawbox_patch::Error::Stream(cause)) => self.route.explain(Err(cause)).await,
            Err(thawbox_patch::Error::Output(cause)) => Err(Error::System("write the patch", cause)),
            written => Ok(written?),
        }
    }

    async fn cow_volume(&self, target: Option<&Path>) -> Result<Volume, Error> {
        let mut volumes = self.config().await?.volumes;
        volumes.retain(|volume| volume.cow);
        let targets: Vec<_> = volumes.iter().map(|volume| volume.target.clone()).collect();
        volumes.retain(|volume| target.is_none_or(|target| target == volume.target));
        match volumes.pop() {
            Some(volume) if volumes.is_empty() => Ok(volume),
            _ if targets.is_empty() => {
                Err(Error::Invalid(format!("sandbox {} has no copy-on-write volume", self.id)))
            }
            _ => Err(Error::Invalid(format!("name one of the sandbox's copy-on-write volumes: {targets:?}"))),
        }
    }
}
