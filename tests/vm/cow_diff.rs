//! How the work on a copy-on-write volume reaches the host: `diff` and `fetch`.

use std::path::PathBuf;

use crate::harness::Host;
use crate::volumes::git;

const COMMIT: &str = "git -c user.name=Guest -c user.email=guest@example.com commit -qam guest";

/// Commits what is in `repo`.
fn repository(host: &Host) -> PathBuf {
    let repo = host.path("repo");
    for words in ["init -q --template= -b main", "add .", "commit -qm first"] {
        git(&repo, words);
    }
    repo
}

#[test]
fn writes_to_a_cow_volume_reach_the_host_only_as_a_patch() {
    let host = Host::new();
    let files = ["edited", "removed", "folder/moved"];
    for name in &files {
        host.write(&format!("repo/{name}"), format!("{name}\n"));
    }
    host.write("repo/.gitignore", "build/\n");
    host.write("repo/large", vec![0; 5 << 20]);
    let repo = repository(&host);
    host.write("settings", "mounted\n");
    let vm = host.create("-v repo:/repo:cow -v settings:/repo/settings:ro");
    assert_eq!(vm.call("diff ID").succeeds(), "");
    vm.sh(r"set -e; cd /repo; echo more >>edited; chmod +x edited; rm removed large; mv folder renamed
        printf '\0\1' >binary; ln -s edited link; mkdir build; echo out >build/out");
    assert_eq!(git(&repo, "status --porcelain"), "");

    vm.call("diff ID /elsewhere").fails("/repo");
    vm.call("diff ID -- ../edited").fails("inside");
    let stat =
        vm.call("diff ID --stat --ignored --exclude removed -- binary /repo/build edited removed").succeeds();
    let words = Vec::from_iter(stat.split_whitespace()).join(" ");
    assert_eq!(words, "A binary binary A +1 -0 build/out M +1 -0 edited 3 files changed, +2 -0");

    let diff = vm.call("diff ID /repo").exits(0);
    host.write("changes.patch", &diff.says("ignores, such as build/out").stdout);
    git(&repo, "apply --index ../changes.patch");
    let status = git(&repo, "status --porcelain --no-renames");
    assert_eq!(
        status,
        "A  binary\nM  edited\nD  folder/moved\nD  large\nA  link\nD  removed\nA  renamed/moved\n"
    );
    assert_eq!(host.read("repo/link") + &host.read("repo/binary"), "edited\nmore\n\0\x01");
    assert!(git(&repo, "ls-files --stage edited").starts_with("100755"));

    vm.sh("echo again >>/repo/edited");
    host.write("changes.patch", vm.call("diff ID").exits(0).stdout);
    git(&repo, "apply ../changes.patch");
    assert_eq!(host.read("repo/edited"), "edited\nmore\nagain\n");
}

#[test]
fn a_patch_from_a_subfolder_applies_and_keeps_the_hosts_edits() {
    let host = Host::new();
    let lines = "1\n2\n3\n4\n5\n6\n7\n8\n";
    for name in ["replaced", "overwritten", "folder/old"] {
        host.write(&format!("repo/app/{name}"), lines);
    }
    let app = repository(&host).join("app");
    let vm = host.create("-v repo/app:/app:cow");
    vm.sh("cd /app; sed -i s/1/guest/ replaced; rm -r folder; mkdir folder; echo new >folder/new; cat overwritten");
    for name in ["replaced", "overwritten", "folder/added"] {
        host.write(&format!("repo/app/{name}"), format!("{lines}host\n"));
    }
    vm.sh("echo from what it read earlier >/app/overwritten");
    assert!(vm.call("diff ID").fails("the host has also changed overwritten").stdout.is_empty());

    host.write("changes.patch", vm.call("diff ID --exclude overwritten").succeeds());
    git(&app, "apply ../../changes.patch");
    assert_eq!(host.read("repo/app/replaced"), "guest\n2\n3\n4\n5\n6\n7\n8\nhost\n");
    let folder = ["old", "new", "added"].map(|name| app.join("folder").join(name).exists());
    assert_eq!(folder, [false, true, true]);
}

#[test]
fn commits_in_a_linked_worktree_are_fetched_as_a_branch() {
    let host = Host::new();
    host.write("repo/note", "first\n");
    let repo = repository(&host);
    git(&repo, "worktree add -q ../linked");
    let history = repo.join(".git").canonicalize().unwrap();
    let also = format!("{0}:{0}:cow", history.display());
    host.call("run -v linked:/work:cow -- true").exits(0).says(&format!("add -v \"{also}\""));

    let vm = host.create(&format!("-v linked:/work:cow -v {also}"));
    // The scratch folder is under /root if root runs the tests.
    vm.sh("sudo chmod o+x /root");
    vm.call("fetch ID /work").fails("no commit that the host lacks");
    vm.sh(&format!("cd /work; echo guest >note; {COMMIT}"));
    vm.call("fetch ID /work --branch linked").fails("never moved");
    let branch = vm.call("fetch ID /work").exits(0).says("1 new commit,").text();
    assert_eq!(branch, format!("thawbox/{vm}\n"));
    assert_eq!(git(&repo, &format!("log --format=%s {branch}")), "guest\nfirst\n");
    assert_eq!(git(&repo, "log --format=%s linked") + &host.read("linked/note"), "first\nfirst\n");
}
