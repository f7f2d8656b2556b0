//! Real programs on the host's folders.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::Host;

/// Takes a lock of each kind without waiting, and says how that went. Under emulation, the two kinds
/// exclude each other on one file.
const TRY_LOCKS: &str = "
import fcntl
files = {fcntl.flock: open('/work/lock', 'r+'), fcntl.lockf: open('/work/records', 'r+')}
for lock, file in files.items():
    try:
        lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        print('taken', flush=True)
    except BlockingIOError:
        print('busy')
";

/// Runs the host's own git, with none of the user's settings, and returns its stdout.
#[track_caller]
pub fn git(folder: &Path, words: &str) -> String {
    let mut command = Command::new("git");
    command.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1").current_dir(folder);
    command.args(["-c", "user.name=Host", "-c", "user.email=host@example.com"]);
    let output = command.args(words.split_whitespace()).output().expect("git is installed");
    assert!(output.status.success(), "git {words}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn git_clones_commits_and_packs_on_a_share() {
    let host = Host::new();
    host.write("work/origin/README", "first\n");
    for words in ["init -q --template=", "add .", "commit -qm first"] {
        git(&host.path("work/origin"), words);
    }
    let script = "set -e; cd /work; git clone -q --template= origin clone; cd clone; echo second >>README
        git -c user.name=Guest -c user.email=guest@example.com commit -qam second; git gc -q";
    host.call("run -v work:/work").sh(script).succeeds();

    let clone = host.path("work/clone");
    git(&clone, "fsck --strict");
    assert_eq!(git(&clone, "log --format=%s"), "second\nfirst\n");
    assert_eq!(git(&clone, "status --porcelain"), "");
    assert!(git(&clone, "count-objects").starts_with("0 objects"));
}

#[test]
fn the_default_user_works_on_a_share_whoever_owns_it() {
    let host = Host::new();
    host.write("work/private", "old\n");
    for (path, mode) in [("work", 0o700), ("work/private", 0o600)] {
        fs::set_permissions(host.path(path), Permissions::from_mode(mode)).unwrap();
        if host.path(path).metadata().unwrap().uid() == 0 {
            chown(host.path(path), Some(4321), Some(4321)).unwrap();
        }
    }
    let vm = host.create("-v work:/work");
    let script = "set -e; cd /work; test $(id -u) != 0
        exec 3<private; echo new >draft; mv draft private; cat - private <&3
        mkdir tree; echo data >tree/file; ln tree/file tree/twin; ln -s file tree/link
        chmod 750 tree/file; touch -d @86400 tree/file
        tar cf tree.tar tree; rm -r tree; tar xf tree.tar; cat tree/link
        python3 -m venv --without-pip env; env/bin/python -c 'import sys; print(sys.prefix)'";
    assert_eq!(vm.sh(script), "old\nnew\ndata\n/work/env\n");
    let file = host.path("work/tree/twin").metadata().unwrap();
    let owner = host.path("work").metadata().unwrap().uid();
    assert_eq!((file.nlink(), file.mode() & 0o7777, file.mtime(), file.uid()), (2, 0o750, 86400, owner));
    assert_eq!(host.path("work/tree/link").read_link().unwrap(), Path::new("file"));

    let program = "
import mmap, sqlite3
writer, reader = (sqlite3.connect('/work/db', isolation_level=None) for _ in range(2))
print(*writer.execute('pragma journal_mode=wal').fetchone())
writer.execute('create table t as select 42')
print(*reader.execute('select * from t').fetchone(), *reader.execute('pragma integrity_check').fetchone())
with open('/work/private', 'r+b') as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[:3] = b'map'
    memory.flush()
";
    assert_eq!(vm.exec("").python(program).succeeds(), "wal\n42 ok\n");
    assert_eq!(host.read("work/private"), "map\n");
}

/// What a database image does at each start: root hands the data to a service user, who then uses it.
const ENTRYPOINT: &str = r#"set -e; find /data ! -user nobody -exec chown nobody {} +; chmod 700 /data
    setpriv --reuid nobody --regid nogroup --clear-groups sh -ec 'cd /data; umask 077; mkdir -p base
        echo row | dd of=base/table oflag=append,dsync conv=notrunc status=none; sync -f .; cat base/table'"#;

#[test]
fn a_service_user_is_handed_a_volume_and_no_owner_changes_on_the_host() {
    let host = Host::new();
    fs::create_dir(host.path("data")).unwrap();
    let host_owner = |path| host.path(path).metadata().map(|file| (file.uid(), file.gid())).unwrap();
    let before = host_owner("data");
    let vm = host.create("-v data:/data");
    assert_eq!(vm.exec("-u root").sh(ENTRYPOINT).succeeds(), "row\n");
    vm.exec("-u root").sh("install -m 4755 -g nogroup /dev/null /data/tool").succeeds();

    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    let look = "! ls /data && sudo stat -c '%U:%G %a' /data/base /data/base/table /data/tool";
    assert_eq!(vm.sh(look), "nobody:nogroup 700\nnobody:nogroup 600\nroot:nogroup 4755\n");
    assert_eq!(["data", "data/base/table", "data/tool"].map(host_owner), [before; 3]);
    assert_eq!(host.path("data/tool").metadata().unwrap().mode() & 0o7777, 0o755);

    let restart = format!("stat -c %U /data/base/table; {ENTRYPOINT}");
    assert_eq!(host.call("run -u root -v data:/data").sh(&restart).succeeds(), "user\nrow\nrow\n");
}

#[test]
fn a_change_on_the_host_is_seen_at_the_next_open() {
    let host = Host::new();
    let paths = ["work/note", "settings/single"];
    for path in &paths {
        host.write(path, "first\n");
    }
    let vm = host.create("-v work:/work -v settings/single:/opt/single");
    let both = || vm.sh("cat /work/note /opt/single");
    assert_eq!(both(), "first\nfirst\n");
    for text in ["other\n", "a good deal longer\n", "s\n"] {
        for path in &paths {
            host.write(path, text);
        }
        assert_eq!(both(), text.repeat(2));
    }
    for path in paths {
        host.write("draft", "replaced\n");
        fs::rename(host.path("draft"), host.path(path)).unwrap();
    }
    assert_eq!(both(), "replaced\nreplaced\n");

    fs::rename(host.path("work/note"), host.path("work/moved")).unwrap();
    assert_eq!(vm.sh("! cat /work/note && cat /work/moved && echo back >>/opt/single"), "replaced\n");
    assert_eq!(host.read("settings/single"), "replaced\nback\n");
}

/// Keeps both files open while the host changes one and replaces the other, each time that it reads a line.
const READER: &str = "
import os, sys
files = [os.open(path, os.O_RDONLY) for path in ('/work/changed', '/work/replaced')]
while True:
    print(open('/work/replaced').read(), os.stat('/work/changed').st_size, end=' ')
    print(*(os.pread(file, 99, 0).decode() for file in files), flush=True)
    if not sys.stdin.readline(): break
";

#[test]
fn an_open_file_shows_the_hosts_changes_at_once_and_keeps_its_content_when_replaced() {
    let host = Host::new();
    host.write("work/changed", "before");
    host.write("work/replaced", "original");
    let mut reader = host.call("run -i -v work:/work").python(READER).stdin(Stdio::piped()).start();
    reader.prints("original 6 before original\n");
    host.write("work/changed", "afterwards");
    host.write("draft", "new");
    fs::rename(host.path("draft"), host.path("work/replaced")).unwrap();
    reader.send("\n");
    reader.prints("new 10 afterwards original\n");
}

#[test]
fn locks_hold_between_sandboxes_and_a_timeout_ends_a_wait() {
    let host = Host::new();
    host.write("work/lock", "");
    host.write("work/records", "");
    let holder = host.create("-v work:/work");
    let rival = host.create("-v work:/work");
    let hold = format!("{TRY_LOCKS}import signal; signal.pause()");
    let holding = holder.exec("").python(&hold).start();
    holding.prints("taken\ntaken\n");
    assert_eq!(rival.exec("").python(TRY_LOCKS).succeeds(), "busy\nbusy\n");

    let wait = "echo waiting; exec flock /work/lock echo taken";
    assert_eq!(rival.exec("--timeout 3s").sh(wait).exits(124).text(), "waiting\n");
    rival.await_processes("flock", 0);

    let waiting = rival.exec("").sh(wait).start();
    rival.await_processes("flock", 1);
    holder.call("rm ID").succeeds();
    assert_eq!(waiting.exits(0).text(), "waiting\ntaken\n");
}
