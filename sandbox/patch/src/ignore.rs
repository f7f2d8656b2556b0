//! Asks git which of the guest's files the repository ignores.
//!
//! The guest may have changed the rules, as when it adds a package with a `.gitignore`. So git is given a scratch
//! work tree that holds only `.gitignore` files: the guest's where it has changed one, and otherwise the host's.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::blob::{Extent, Mode};
use crate::compare::Edits;
use crate::repository::Repository;
use crate::spool::{Budget, Spool};

const RULE_FILE: &str = ".gitignore";
/// Each may cost a folder in the scratch tree.
const MAX_RULE_FOLDERS: u64 = 200_000;
const MAX_RULE_FILE_BYTES: u64 = 1 << 20;

pub fn is_rule_file(path: &Path) -> bool {
    path.ends_with(RULE_FILE)
}

/// Those of `paths` that match an ignore rule and are not tracked. `edits` has the guest's rule files.
pub fn ignored(
    repository: &Repository,
    paths: &BTreeSet<PathBuf>,
    edits: &Edits,
    spool: &Spool,
) -> Result<BTreeSet<PathBuf>, Error> {
    let scratch = tempfile::tempdir().map_err(Error::Spool)?;
    let mut folders = Budget::new(MAX_RULE_FOLDERS, "folders above .gitignore files");
    let mut mirror = |path: &Path, rules: Option<Vec<u8>>| {
        folders.spend(path.iter().count() as u64)?;
        let path = scratch.path().join(path);
        let written = match rules {
            Some(rules) => {
                fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| fs::write(&path, rules))
            }
            None => fs::remove_file(&path),
        };
        // It fails if the guest has made a folder of that name, or a path too long for git.
        if let Err(error) = written {
            tracing::debug!(%error, ?path, "cannot mirror a .gitignore file");
        }
        Ok::<_, Error>(())
    };
    for (path, rules) in host_rules(repository, paths) {
        mirror(&path, Some(rules))?;
    }
    for (path, edit) in edits.iter().filter(|(path, _)| is_rule_file(path)) {
        let file = edit.current.filter(|blob| blob.mode != Mode::Link && blob.size <= MAX_RULE_FILE_BYTES);
        let rules = file.and_then(|blob| spool.content(&blob)).map(Extent::read).transpose();
        mirror(&repository.prefix.join(path), rules.map_err(Error::Spool)?)?;
    }

    // A folder that is ignored as a whole is not part of the repository, and its own path shows that.
    let root = Path::new(".").join(&repository.prefix);
    fs::create_dir_all(scratch.path().join(&root)).map_err(Error::Spool)?;
    let mut input = Vec::new();
    let folder = (!repository.prefix.as_os_str().is_empty()).then(|| root.clone());
    for path in folder.into_iter().chain(paths.iter().map(|path| root.join(path))) {
        input.extend(path.as_os_str().as_bytes().iter().chain(&[0]));
    }
    let mut ignored = BTreeSet::new();
    let check = repository.git(&["check-ignore", "--no-index", "--stdin", "-z"]).work_tree(scratch.path());
    check.input(&input).succeeds_with(1).stream(|output| {
        each_path(output, |path| ignored.extend(path.strip_prefix(&root).map(Path::to_owned)))
    })?;
    if ignored.contains(Path::new("")) {
        return Ok(BTreeSet::new());
    }
    if !ignored.is_empty() {
        repository.git(&["ls-files", "--cached", "--recurse-submodules", "-z"]).stream(|output| {
            each_path(output, |path| {
                if let Ok(path) = path.strip_prefix(&repository.prefix) {
                    ignored.remove(path);
                }
            })
        })?;
    }
    Ok(ignored)
}

/// The host's rule files in the folders above `paths`, by their paths from the repository's top.
fn host_rules(repository: &Repository, paths: &BTreeSet<PathBuf>) -> Vec<(PathBuf, Vec<u8>)> {
    let mut folders = BTreeSet::from_iter(repository.prefix.ancestors().map(Path::to_owned));
    let mut parents = Vec::from_iter(paths.iter().filter_map(|path| path.parent()));
    parents.dedup();
    for parent in parents {
        let mut folder = repository.prefix.clone();
        for name in parent {
            folder.push(name);
            if !folders.contains(&folder) {
                if !repository.top.join(&folder).symlink_metadata().is_ok_and(|status| status.is_dir()) {
                    break;
                }
                folders.insert(folder.clone());
            }
        }
    }
    let read = |folder: &PathBuf| {
        let path = folder.join(RULE_FILE);
        let file = repository.top.join(folder).join(RULE_FILE);
        file.symlink_metadata()
            .ok()
            .filter(|status| status.is_file() && status.len() <= MAX_RULE_FILE_BYTES)?;
        Some((path, fs::read(file).ok()?))
    };
    folders.iter().filter_map(read).collect()
}

fn each_path(output: &mut dyn BufRead, mut visit: impl FnMut(&Path)) -> Result<(), Error> {
    let visit = |bytes: io::Result<Vec<u8>>| bytes.map(|bytes| visit(Path::new(OsStr::from_bytes(&bytes))));
    output.split(0).try_for_each(visit).map_err(Error::NoGit)
}
