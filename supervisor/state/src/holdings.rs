//! Which files of the home folder each thing needs.

use std::path::PathBuf;

use thawbox_api::Error;
use thawbox_store::Digest;

use crate::home::file_names;
use crate::sandbox_dir::{BASE, LAST_PAUSE, PAUSED};
use crate::{GarbageCollector, Home, ImageStore, SandboxDirs, SnapshotRecord, SnapshotStore, build_cache};

/// Something that takes room in the home folder.
pub struct Holding {
    /// What it is.
    pub kind: HoldingKind,
    /// Its id or name, if there can be several of its kind.
    pub name: Option<String>,
    /// The files and folders that it needs. Others may need them too, and some may be missing.
    pub paths: Vec<PathBuf>,
}

/// See [`Holding`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum HoldingKind {
    Sandbox,
    Snapshot,
    Image,
    BuildCache,
    AuditLogs,
    DiagnosticLogs,
    /// Blobs that no record names.
    Garbage,
}

/// All that is in `home`, except a server's own folders.
pub fn holdings(home: &Home) -> Result<Vec<Holding>, Error> {
    let blobs = home.blobs();
    let with_blobs = |own: PathBuf, records: Vec<PathBuf>| {
        let records = records.iter().filter_map(|path| SnapshotRecord::read(path).ok().flatten());
        let files =
            records.flat_map(|record| Vec::from_iter(record.manifest.files().map(|file| blobs.path(file))));
        files.chain([own]).collect()
    };
    let mut all = Vec::new();
    let mut add = |kind, name, paths| all.push(Holding { kind, name, paths });
    for (dir, _) in SandboxDirs::new(home).list()? {
        let records = [BASE, LAST_PAUSE, PAUSED].map(|name| dir.path.join(name));
        add(HoldingKind::Sandbox, Some(dir.id), with_blobs(dir.path, records.into()));
    }
    let snapshots = SnapshotStore::new(home);
    for name in snapshots.names()? {
        let path = snapshots.path(&name)?;
        add(HoldingKind::Snapshot, Some(name), with_blobs(path.clone(), vec![path]));
    }
    let images = ImageStore::new(home);
    for name in images.names()? {
        let blob = images.load(&name).ok().flatten().map(|image| blobs.path(&image.digest));
        let paths = blob.into_iter().chain([images.path(&name)?]).collect();
        add(HoldingKind::Image, Some(name), paths);
    }
    add(
        HoldingKind::BuildCache,
        None,
        with_blobs(home.join(build_cache::FOLDER), build_cache::all_steps(home)?),
    );
    add(HoldingKind::AuditLogs, None, vec![home.join(crate::home::AUDIT)]);
    add(HoldingKind::DiagnosticLogs, None, vec![home.diagnostic_logs()]);
    if let Some(needed) = GarbageCollector::new(home).referenced()? {
        let stored = file_names(blobs.folder())?.into_iter().filter_map(|name| Digest::parse(&name));
        let garbage = stored.filter(|blob| !needed.contains(blob)).map(|blob| blobs.path(&blob));
        add(HoldingKind::Garbage, None, garbage.collect());
    }
    Ok(all)
}
