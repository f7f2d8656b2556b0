//! Takes a guest's commits into the host's repository, as a new branch.
//!
//! All that comes from the guest is a pack and the id of a commit. The pack is checked in a folder of its own, and
//! only the objects that the commit needs then enter the repository.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use thawbox_protocol::text::printable;

use crate::Error;
use crate::policy::overlap;
use crate::repository::{Git, Repository};

/// The largest pack to take from a guest.
pub const MAX_PACK_BYTES: u64 = 1 << 30;
const MAX_OBJECTS: u64 = 2_000_000;
/// The sum of the new objects' sizes, once they are unpacked.
const MAX_UNPACKED_BYTES: u64 = 8 << 30;
/// A few small trees that name each other many times would fill any disk when they are checked out.
const MAX_CHECKOUT_ENTRIES: u64 = 2_000_000;
const MAX_CHECKOUT_BYTES: u64 = 64 << 30;
/// Where a pack's header counts its objects.
const COUNT_OFFSET: u64 = 8;

/// The branch that holds a guest's commits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fetched {
    /// Its name, without `refs/heads/`.
    pub branch: String,
    /// The id of its last commit.
    pub commit: String,
    /// How many of its commits are new to the repository.
    pub new_commits: u64,
}

/// Whether `text` is the full id of an object, of SHA-1 or SHA-256.
pub fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Repository {
    /// The ids of `HEAD` and of the latest refs, one a line. A pack can leave out what they lead to. This blocks.
    pub fn tips(&self) -> Result<String, Error> {
        let refs =
            self.git(&["for-each-ref", "--count=1000", "--sort=-committerdate", "--format=%(objectname)"]);
        Ok(refs.text()? + &self.resolve("HEAD")?)
    }

    /// Refuses a name that no branch can have, or that a branch at another commit has. This blocks.
    pub fn check_branch(&self, branch: &str, commit: &str) -> Result<(), Error> {
        let name = format!("refs/heads/{branch}");
        let is_valid = !branch.starts_with('-') && branch != "HEAD" && branch != "@";
        if !is_valid || self.git(&["check-ref-format"]).args([&name]).text().is_err() {
            return Err(Error::Refused(format!("{branch:?} cannot be the name of a branch")));
        }
        if !["", commit].contains(&self.resolve(&name)?.trim_end()) {
            return Err(Error::Refused(format!(
                "the branch {branch:?} exists, and is never moved; name a new one with --branch"
            )));
        }
        Ok(())
    }

    /// Checks `pack`, and makes `branch` at `commit`. No new commit may change one of the `protected` paths, which
    /// are relative to the repository's folder. This blocks.
    pub fn import(
        &self,
        pack: File,
        commit: &str,
        branch: &str,
        protected: &[PathBuf],
    ) -> Result<Fetched, Error> {
        if !is_object_id(commit) {
            return Err(Error::Refused(format!("\"{}\" is not the id of a commit", printable(commit))));
        }
        self.check_branch(branch, commit)?;
        let name = format!("refs/heads/{branch}");
        let mut fetched = Fetched { branch: branch.into(), commit: commit.into(), new_commits: 0 };
        if !self.resolve(&name)?.is_empty() {
            return Ok(fetched);
        }
        let objects = self.top.join(self.git(&["rev-parse", "--git-path", "objects"]).path()?);
        let quarantine =
            Quarantine::new(self, &objects, commit).map_err(|cause| Error::base(&objects, cause))?;
        quarantine.index(pack)?;
        fetched.new_commits =
            quarantine.walk(&["rev-list", "--count"]).text()?.trim_end().parse().unwrap_or(0);
        if fetched.new_commits == 0 {
            let problem =
                "the guest has no commit that the host lacks; `thawbox diff` shows uncommitted changes";
            return Err(Error::Refused(problem.into()));
        }
        // The walk fails if an object is missing.
        let needed = quarantine.walk(&["rev-list", "--objects", "--no-object-names"]).text()?;
        quarantine.check_sizes(&needed)?;
        quarantine.check_protected(protected)?;
        let install = quarantine.git(&["pack-objects", "--quiet", "--window=0", "--delta-base-offset"]);
        install.args([objects.join("pack/pack")]).input(needed.as_bytes()).text()?;
        // An empty old value makes it fail if the branch has appeared meanwhile.
        self.git(&["update-ref", "--no-deref", "-m", "thawbox fetch"]).args([&name, commit, ""]).text()?;
        Ok(fetched)
    }

    /// A line with the id that `name` stands for, or nothing.
    fn resolve(&self, name: &str) -> Result<String, Error> {
        self.git(&["rev-parse", "--quiet", "--verify"]).args([name]).succeeds_with(1).text()
    }
}

/// A temporary object directory, with the repository's own as its alternate. Dropping it removes it.
struct Quarantine<'a> {
    repository: &'a Repository,
    folder: tempfile::TempDir,
    commit: &'a str,
}

impl<'a> Quarantine<'a> {
    fn new(repository: &'a Repository, objects: &Path, commit: &'a str) -> io::Result<Self> {
        // `git gc` clears away a folder of this name that a crash has left.
        let folder = tempfile::Builder::new().prefix("tmp_objdir-thawbox-").tempdir_in(objects)?;
        fs::create_dir(folder.path().join("info"))?;
        fs::create_dir(folder.path().join("pack"))?;
        fs::write(folder.path().join("info/alternates"), "..\n")?;
        Ok(Self { repository, folder, commit })
    }

    fn git<'g>(&self, arguments: &[&'static str]) -> Git<'g> {
        self.repository.git(arguments).env("GIT_OBJECT_DIRECTORY", self.folder.path())
    }

    /// Runs a git command over the commits that the repository lacks.
    fn walk<'g>(&self, arguments: &[&'static str]) -> Git<'g> {
        self.git(arguments).args([self.commit, "--not", "--all"])
    }

    /// Takes the pack in, with the checks of `git fsck` on each object.
    fn index(&self, pack: File) -> Result<(), Error> {
        let mut count = [0; 4];
        pack.read_exact_at(&mut count, COUNT_OFFSET)
            .map_err(|_| Error::Refused("the guest sent no pack".into()))?;
        check_limit(u32::from_be_bytes(count).into(), MAX_OBJECTS, "objects")?;
        self.git(&["index-pack", "--stdin", "--strict", "--threads=1"]).input_file(pack).text()?;
        match self.git(&["cat-file", "-t"]).args([self.commit]).text()?.trim_end() {
            "commit" => Ok(()),
            other => Err(Error::Refused(format!("the guest sent a {other} in the place of a commit"))),
        }
    }

    fn check_sizes(&self, objects: &str) -> Result<(), Error> {
        let sizes =
            self.git(&["cat-file", "--batch-check=%(objectsize)"]).input(objects.as_bytes()).text()?;
        let total = sizes.lines().filter_map(|size| size.parse().ok()).fold(0, u64::saturating_add);
        check_limit(total, MAX_UNPACKED_BYTES, "bytes when unpacked")?;
        self.git(&["ls-tree", "-r", "-t", "-l", "-z"]).args([self.commit]).stream(|output| {
            let mut bytes = 0_u64;
            for (count, entry) in (1..).zip(output.split(0)) {
                // MODE TYPE ID SIZE PATH, with a dash for the size of a tree.
                let entry = entry.map_err(Error::NoGit)?;
                let size = String::from_utf8_lossy(&entry)
                    .split_whitespace()
                    .nth(3)
                    .and_then(|size| size.parse().ok());
                bytes = bytes.saturating_add(size.unwrap_or(0));
                check_limit(count, MAX_CHECKOUT_ENTRIES, "files and folders in a checkout")?;
                check_limit(bytes, MAX_CHECKOUT_BYTES, "bytes in a checkout")?;
            }
            Ok(())
        })
    }

    /// Compares each new commit with each of its parents. `rev-list -- PATH` would not do: it passes a merge that
    /// has the path as one new parent has it, and that parent can be an empty commit with no history.
    fn check_protected(&self, protected: &[PathBuf]) -> Result<(), Error> {
        if protected.is_empty() {
            return Ok(());
        }
        let protected = Vec::from_iter(protected.iter().map(|path| self.repository.prefix.join(path)));
        // Only the first part of each, to find a file or link in the place of a folder above it too.
        let patterns = protected.iter().filter_map(|path| path.iter().next()).map(|name| {
            let mut pattern = OsString::from(":(top,literal,icase)");
            pattern.push(name);
            pattern
        });
        let commits = self.walk(&["rev-list"]).text()?;
        let changes = self.git(&["diff-tree", "--stdin", "--no-commit-id", "--root", "-m", "-r", "-z"]);
        let changes = changes.args(["--name-only", "--ignore-submodules=none", "--"]).args(patterns);
        changes.input(commits.as_bytes()).stream(|output| {
            for changed in output.split(0) {
                let changed = PathBuf::from(OsString::from_vec(changed.map_err(Error::NoGit)?));
                if let Some(path) = protected.iter().find(|path| overlap(path, &changed)) {
                    return Err(Error::Refused(format!("a commit changes the protected path {path:?}")));
                }
            }
            Ok(())
        })
    }
}

fn check_limit(amount: u64, limit: u64, unit: &str) -> Result<(), Error> {
    if amount > limit {
        return Err(Error::Refused(format!("the guest's commits exceed the limit of {limit} {unit}")));
    }
    Ok(())
}
