//! Brings a guest's work on a copy-on-write volume to the host: as a patch that `git apply` takes, or as a branch.
//!
//! The guest is hostile. All that it sends is checked and spooled before the first byte of a patch is written, so a
//! bad stream never gives half a patch. Making a patch only reads the volume.

mod binary;
mod blob;
mod commits;
mod compare;
mod error;
mod folder;
mod format;
mod ignore;
mod listing;
mod overlay;
mod policy;
mod repository;
mod spool;
mod text;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use commits::{Fetched, MAX_PACK_BYTES, is_object_id};
pub use error::Error;
pub use policy::Filter;
pub use repository::Repository;
use thawbox_guest_protocol::agent::Change;
use thawbox_protocol::message;
use thawbox_protocol::text::printable_path;

const MAX_EXAMPLES: usize = 5;

/// The volume to which the patch applies.
#[derive(Clone, Copy, Debug)]
pub struct Base<'a> {
    /// The folder on the host.
    pub folder: &'a Path,
    /// For a single shared file, its name in `folder`. Every other name is left out.
    pub only: Option<&'a OsStr>,
    /// The hidden and read-only paths, relative to `folder`. The patch neither changes nor shows them.
    pub protected: &'a [PathBuf],
    /// The repository that holds `folder`. The patch's paths start from its top, as git's own do.
    pub repository: Option<&'a Repository>,
    /// The repository as it is found from where the patch may be applied. git skips what is outside that folder.
    pub applied_in: Option<&'a Repository>,
    /// When the sandbox was created. It matters only if its agent records no originals.
    pub created: Option<SystemTime>,
}

impl<'a> Base<'a> {
    /// A whole folder, in no repository.
    pub fn new(folder: &'a Path) -> Self {
        Self { folder, only: None, protected: &[], repository: None, applied_in: None, created: None }
    }
}

/// What went into a patch, and what did not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// How many files and links the patch adds, changes or deletes.
    pub files: u64,
    /// How many changes it omits, because they are to `.git`, a protected path or a special file.
    pub left_out: u64,
    /// The paths of the first few of those, safe to print.
    pub left_out_examples: Vec<String>,
    /// How many changes it omits because the repository ignores their paths.
    pub ignored: u64,
    /// The paths of the first few of those, safe to print.
    pub ignored_examples: Vec<String>,
    /// The files in the patch, in order.
    pub changes: Vec<FileChange>,
}

/// One file or link in a patch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileChange {
    /// Its path in the volume. The guest chose it, so it is not safe to print.
    pub path: PathBuf,
    /// Whether the patch makes it.
    pub is_new: bool,
    /// Whether the patch deletes it.
    pub is_deleted: bool,
    /// How many lines are added and how many removed, unless it is binary.
    pub lines: Option<(u64, u64)>,
}

impl Summary {
    fn leave_out(&mut self, path: &Path) {
        self.left_out += 1;
        if self.left_out_examples.len() < MAX_EXAMPLES {
            self.left_out_examples.push(printable_path(path));
        }
    }
}

/// The state that the steps of making a patch have in common.
struct PatchContext<'a> {
    folder: folder::VolumeRoot,
    policy: policy::Policy<'a>,
    filter: &'a Filter,
    repository: Option<&'a Repository>,
    /// [`Base::created`], in nanoseconds since the Unix epoch.
    created: Option<i64>,
    spool: spool::Spool,
    summary: Summary,
}

impl PatchContext<'_> {
    /// The repository whose ignore rules apply. They do not to a file that was shared by name.
    fn ignoring_repository(&self) -> Option<&Repository> {
        self.repository.filter(|_| !self.filter.include_ignored && self.policy.is_in_volume(Path::new("")))
    }

    /// Drops the paths that are not wanted. `edits` has the guest's `.gitignore` files.
    fn select(
        &mut self,
        mut paths: BTreeSet<PathBuf>,
        edits: &compare::Edits,
    ) -> Result<BTreeSet<PathBuf>, Error> {
        paths.retain(|path| self.filter.includes(path));
        if let Some(repository) = self.ignoring_repository().filter(|_| !paths.is_empty()) {
            let ignored = ignore::ignored(repository, &paths, edits, &self.spool)?;
            paths.retain(|path| !ignored.contains(path));
            self.summary.ignored = ignored.len() as u64;
            self.summary.ignored_examples =
                ignored.iter().take(MAX_EXAMPLES).map(|path| printable_path(path)).collect();
        }
        Ok(paths)
    }
}

/// Gets the changes from a `guest` that has agreed to [`Op::Changes`](thawbox_guest_protocol::agent::Op::Changes), and
/// writes the patch that makes them in `base`. If nothing differs, nothing is written. This blocks.
pub fn write_patch(
    guest: impl Read + Write,
    base: &Base,
    filter: &Filter,
    output: &mut impl Write,
) -> Result<Summary, Error> {
    let nanoseconds =
        |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as i64;
    let mut context = PatchContext {
        folder: folder::VolumeRoot::open(base.folder)?,
        policy: policy::Policy::new(base),
        filter,
        repository: base.repository,
        created: base.created.map(nanoseconds),
        spool: spool::Spool::new()?,
        summary: Summary::default(),
    };
    let mut guest = BufReader::new(guest);
    let edits = match message::receive(&mut guest).map_err(Error::Stream)? {
        Change::Listing => listing::receive(&mut guest, &mut context)?,
        first => overlay::receive(first, &mut guest, &mut context)?,
    };
    let plan = compare::plan(&edits, &mut context)?;
    let prefix = base.repository.map_or(Path::new(""), |repository| &repository.prefix);
    if let Some((here, _)) =
        base.applied_in.zip(base.repository).filter(|(here, there)| here.top == there.top)
    {
        let skipped =
            Vec::from_iter(plan.keys().copied().filter(|path| !prefix.join(path).starts_with(&here.prefix)));
        if !skipped.is_empty() {
            return Err(Error::Skipped { paths: compare::list(&skipped), top: printable_path(&here.top) });
        }
    }
    let mut patch = format::Patch::new(output, &context.spool);
    for (path, versions) in plan {
        let lines = patch.add(&prefix.join(path), versions)?;
        let [is_new, is_deleted] = versions.map(|version| version.is_none());
        context.summary.changes.push(FileChange { path: path.into(), is_new, is_deleted, lines });
        context.summary.files += 1;
    }
    patch.finish()?;
    Ok(context.summary)
}
