//! A guest's commits become a branch only if they are sound, and change nothing else.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;
use thawbox_patch::{Error, Fetched, Repository};

use crate::harness::{file, git, repository, try_git};

/// A host's repository, and a guest's copy of it.
struct Pair {
    host: TempDir,
    guest: TempDir,
}

impl Pair {
    fn new() -> Self {
        let host = repository(&[file("note", "old\n"), file("guarded", "old\n")]);
        let guest = TempDir::new().unwrap();
        git(guest.path(), &["clone", "--quiet", host.path().to_str().unwrap(), "."]);
        Self { host, guest }
    }

    fn commit(&self, name: &str) -> String {
        fs::write(self.guest.path().join(name), "new\n").unwrap();
        git(self.guest.path(), &["add", "--all"]);
        git(self.guest.path(), &["commit", "--quiet", "--message=next"]);
        git(self.guest.path(), &["rev-parse", "HEAD"])
    }

    /// Stores an object in the guest, however wrong it is.
    fn object(&self, kind: &str, content: &[u8]) -> String {
        let output =
            try_git(self.guest.path(), &["hash-object", "-w", "--literally", "--stdin", "-t", kind], content);
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    fn tree(&self, mode: &str, names: impl Iterator<Item = String>, id: &str) -> String {
        let id = Vec::from_iter(
            (0..id.len()).step_by(2).map(|at| u8::from_str_radix(&id[at..at + 2], 16).unwrap()),
        );
        let entries = names.flat_map(|name| [format!("{mode} {name}\0").as_bytes(), &id].concat());
        self.object("tree", &Vec::from_iter(entries))
    }

    fn commit_of(&self, tree: &str) -> String {
        git(self.guest.path(), &["commit-tree", "-m", "made up", tree])
    }

    fn pack(&self, commit: &str) -> Vec<u8> {
        let wanted = format!("{commit}\n^origin/main\n");
        try_git(self.guest.path(), &["pack-objects", "--revs", "--stdout"], wanted.as_bytes()).stdout
    }

    fn import(
        &self,
        pack: &[u8],
        commit: &str,
        branch: &str,
        protected: &[PathBuf],
    ) -> Result<Fetched, Error> {
        let mut spooled = tempfile::tempfile().unwrap();
        spooled.write_all(pack).unwrap();
        Repository::find(self.host.path()).unwrap().import(spooled, commit, branch, protected)
    }

    /// Expects an error with `cause`, and that the host has no more refs, objects or folders of them than before.
    #[track_caller]
    fn refuses(&self, pack: &[u8], commit: &str, branch: &str, cause: &str) {
        let state = || {
            let folders = fs::read_dir(self.host.path().join(".git/objects")).unwrap().count();
            (
                git(self.host.path(), &["for-each-ref"]),
                git(self.host.path(), &["count-objects", "-v"]),
                folders,
            )
        };
        let before = state();
        let protected = ["Guarded".into(), "keys/secret".into()];
        let error = self.import(pack, commit, branch, &protected).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(state(), before);
    }
}

#[test]
fn commits_become_a_branch_and_nothing_else_changes() {
    let pair = Pair::new();
    let hook = pair.host.path().join(".git/hooks/reference-transaction");
    fs::create_dir_all(hook.parent().unwrap()).unwrap();
    fs::write(&hook, "#!/bin/sh\ntouch hook-ran\n").unwrap();
    fs::set_permissions(hook, fs::Permissions::from_mode(0o755)).unwrap();
    pair.commit("note");
    let commit = pair.commit("other");
    for new_commits in [2, 0] {
        let fetched = pair.import(&pair.pack(&commit), &commit, "work/one", &["guarded".into()]).unwrap();
        assert_eq!(fetched.new_commits, new_commits);
    }
    assert_eq!(git(pair.host.path(), &["show", "work/one:other"]), "new");
    assert_eq!(git(pair.host.path(), &["status", "--porcelain", "--branch"]), "## main");
    git(pair.host.path(), &["fsck", "--strict"]);
}

#[test]
fn no_branch_is_moved_and_no_odd_name_is_taken() {
    let pair = Pair::new();
    let commit = pair.commit("note");
    let pack = pair.pack(&commit);
    pair.refuses(&pack, &commit, "main", "never moved");
    for name in ["", "-d", "HEAD", "../tags/x", "a b", "x@{1}"] {
        pair.refuses(&pack, &commit, name, "cannot be the name");
    }
    pair.refuses(&pack, "--all", "new", "not the id");
}

#[test]
fn unsound_commits_leave_no_trace() {
    let pair = Pair::new();
    let first = git(pair.guest.path(), &["rev-parse", "HEAD"]);
    pair.refuses(&pair.pack(&first), &first, "new", "no commit that the host lacks");

    let commit = pair.commit("guarded");
    let pack = pair.pack(&commit);
    pair.refuses(&pack, &commit, "new", "protected path");
    pair.refuses(&pack[..pack.len() - 1], &commit, "new", "index-pack");
    pair.refuses(b"", &commit, "new", "no pack");
    pair.refuses(b"PACK\0\0\0\x02\xff\xff\xff\xff", &commit, "new", "limit of 2000000 objects");
    pair.refuses(
        &pack,
        &git(pair.guest.path(), &["rev-parse", "HEAD:guarded"]),
        "new",
        "a blob in the place",
    );
    let alone =
        try_git(pair.guest.path(), &["pack-objects", "--stdout"], format!("{commit}\n").as_bytes()).stdout;
    pair.refuses(&alone, &commit, "new", "index-pack");

    let blob = pair.object("blob", &[b'x'; 1 << 20]);
    for name in [".git", "..", ".GIT"] {
        let commit = pair.commit_of(&pair.tree("100644", [name.to_owned()].into_iter(), &blob));
        pair.refuses(&pair.pack(&commit), &commit, "new", "index-pack");
    }
    let names = || (100..200).map(|number| number.to_string());
    let bomb = (0..4).fold(pair.tree("100644", names(), &blob), |tree, _| pair.tree("40000", names(), &tree));
    let commit = pair.commit_of(&bomb);
    pair.refuses(&pair.pack(&commit), &commit, "new", "in a checkout");
}

#[test]
fn a_protected_path_is_not_changed_by_a_merge_or_from_above() {
    let pair = Pair::new();
    git(pair.host.path(), &["commit", "--quiet", "--allow-empty", "--message=later"]);
    let empty = pair.object("tree", b"");
    let parents = ["-p", "HEAD", "-p", &pair.commit_of(&empty)];
    let merge = git(pair.guest.path(), &[&["commit-tree", "-m", "merge", &empty][..], &parents].concat());
    pair.refuses(&pair.pack(&merge), &merge, "new", "protected path \"Guarded\"");

    let commit = pair.commit("keys");
    pair.refuses(&pair.pack(&commit), &commit, "new", "protected path \"keys/secret\"");

    git(pair.guest.path(), &["reset", "--quiet", "--hard", "HEAD~"]);
    fs::create_dir(pair.guest.path().join("keys")).unwrap();
    let commit = pair.commit("keys/public");
    pair.import(&pair.pack(&commit), &commit, "new", &["keys/secret".into()]).unwrap();
}
