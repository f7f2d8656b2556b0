//! What a sandbox has written over a copy-on-write volume.

use std::env;
use std::io::{BufWriter, Write};
use std::path::{Component, Path, PathBuf};

use thawbox_api::config::volume::{folder_and_file, protected, volume_name};
use thawbox_api::error::host_error;
use thawbox_client::Client;
use thawbox_guest_protocol::agent::Op;
use thawbox_patch::{Base, Filter, Repository, write_patch};
use thawbox_vmm_client::spawn_blocking;

use crate::{Error, Patched, Volume, transfer};

/// What a patch is to hold. A path is relative to the volume, or absolute in the guest, and covers all that is
/// under it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DiffOptions {
    /// The volume's path in the guest. It may be left out if there is only one copy-on-write volume.
    pub target: Option<PathBuf>,
    /// Only these paths, unless there are none.
    pub paths: Vec<PathBuf>,
    /// Not these paths.
    pub exclude: Vec<PathBuf>,
    /// Whether to include the files that the source's git repository ignores.
    pub include_ignored: bool,
    /// Whether to fail if `git apply`, run in this process's working folder, would skip a file. It does that in a
    /// subfolder of the repository, and reports success.
    pub applies_here: bool,
}

/// `id` is that of `sandbox`, or of the paused one that it is a copy of.
pub async fn diff(
    sandbox: &Client,
    id: &str,
    options: &DiffOptions,
    output: impl Write + Send + 'static,
) -> Result<Patched, Error> {
    let DiffOptions { ref target, ref paths, ref exclude, include_ignored, applies_here } = *options;
    let volume = cow_volume(sandbox, target.as_deref()).await?;
    let inside =
        |paths: &[PathBuf]| paths.iter().map(|path| in_volume(&volume, path)).collect::<Result<_, _>>();
    let mut filter = Filter { paths: inside(paths)?, exclude: inside(exclude)?, include_ignored };
    filter.exclude.extend(file_mount_points(&volume, &sandbox.config().await?.volumes));
    let created = sandbox
        .node()
        .sandboxes()
        .get(id)?
        .and_then(|(dir, _)| humantime::parse_rfc3339(&dir.meta().created).ok());
    let (stream, _hang_up) = transfer::open(&sandbox.agent(), Op::Changes(volume_name(&volume))).await?;
    let write = move || {
        let (folder, only) = folder_and_file(&volume);
        let mut output = BufWriter::new(output);
        let repository = Repository::find(folder).ok();
        let here = env::current_dir().ok().filter(|_| applies_here && repository.is_some());
        let applied_in = here.and_then(|here| Repository::find(&here).ok());
        let base = Base {
            folder,
            only,
            protected: &protected(&volume),
            repository: repository.as_ref(),
            applied_in: applied_in.as_ref(),
            created,
        };
        let summary = write_patch(stream, &base, &filter, &mut output)?;
        output.flush().map_err(thawbox_patch::Error::Output).map(|()| summary)
    };
    match spawn_blocking(write).await {
        Err(thawbox_patch::Error::Stream(cause)) => sandbox.agent().explain(Err(cause)).await,
        Err(thawbox_patch::Error::Output(cause)) => Err(Error::System("write the patch", cause)),
        written => written.map_err(host_error),
    }
}

pub async fn cow_volume(sandbox: &Client, target: Option<&Path>) -> Result<Volume, Error> {
    let mut volumes = sandbox.config().await?.volumes;
    volumes.retain(|volume| volume.cow);
    let targets: Vec<_> = volumes.iter().map(|volume| volume.target.clone()).collect();
    volumes.retain(|volume| target.is_none_or(|target| target == volume.target));
    match volumes.pop() {
        Some(volume) if volumes.is_empty() => Ok(volume),
        _ if targets.is_empty() => Err(Error::Invalid(
            "the sandbox has no copy-on-write volume: start one with `-v FOLDER:TARGET:cow`".into(),
        )),
        _ => Err(Error::Invalid(format!("name one of the sandbox's copy-on-write volumes: {targets:?}"))),
    }
}

/// Where single files are mounted inside `volume`. The agent makes an empty file there, which is not the guest's work.
fn file_mount_points(volume: &Volume, all: &[Volume]) -> Vec<PathBuf> {
    let files = all.iter().filter(|other| other.target != volume.target && other.source.is_file());
    files.filter_map(|file| Some(file.target.strip_prefix(&volume.target).ok()?.to_owned())).collect()
}

/// A filter's path, relative to the volume.
fn in_volume(volume: &Volume, path: &Path) -> Result<PathBuf, Error> {
    let parts = path.strip_prefix(&volume.target).unwrap_or(path).components();
    let names = parts.filter(|part| *part != Component::CurDir);
    let inside: Option<PathBuf> =
        names.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect();
    let is_pattern = path.as_os_str().as_encoded_bytes().contains(&b'*');
    inside.filter(|_| !is_pattern).ok_or_else(|| {
        Error::Invalid(format!(
            "{path:?} must be a path inside {:?}, with no `..` and no wildcard",
            volume.target
        ))
    })
}
