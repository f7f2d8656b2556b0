//! Volumes across pauses, forks and snapshots.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};

use crate::harness::{Host, Sandbox, eventually};

/// Starts a command that keeps `/work/log` open, and writes a first line through it. See [`log`].
fn start_logger(vm: &Sandbox) {
    vm.sh("mkfifo ask answer");
    vm.detach("while read line; do echo $line >&3; echo $? >answer; done <>ask 3>>/work/log");
    assert!(log(vm, "first"));
}

/// Has the logger write a line, and tells whether it could.
fn log(vm: &Sandbox, line: &str) -> bool {
    vm.sh(&format!("echo {line} >ask; read status <answer; echo $status")) == "0\n"
}

#[test]
fn an_open_file_outlasts_a_pause_unless_it_is_replaced() {
    let host = Host::new();
    host.write("work/log", "");
    let vm = host.create("-v work:/work");
    start_logger(&vm);
    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    assert!(log(&vm, "second"));

    vm.call("pause ID").succeeds();
    fs::rename(host.path("work/log"), host.path("work/old")).unwrap();
    host.write("work/log", "a namesake\n");
    vm.call("resume ID").succeeds();
    assert!(!log(&vm, "third"));
    assert_eq!(vm.sh("cat /work/old /work/log"), "first\nsecond\na namesake\n");
}

/// Keeps a folder's attributes freshly cached until it is paused, and reports all that it has cached as soon as
/// it is resumed. So the test does not depend on how long the commands around it take.
const WATCHER: &str = "
import mmap, os, time
os.chdir('/work')
opened = os.open('opened', os.O_RDONLY)
mapped = mmap.mmap(os.open('mapped', os.O_RDONLY), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
dirty = mmap.mmap(os.open('dirty', os.O_RDWR), 0)
def look():
    return oct(os.stat('folder').st_mode), os.pread(opened, 9, 0), mapped[:], dirty[:], sorted(os.listdir('folder'))
look()
dirty[:1] = b'D'
open('ready', 'w').close()
while not os.path.exists('folder/added'):
    os.utime('folder')
    time.sleep(0.1)
print(*look())
";

#[test]
fn nothing_that_was_cached_of_a_volume_outlasts_a_pause() {
    let host = Host::new();
    for name in ["opened", "mapped", "dirty", "folder/removed"] {
        host.write(&format!("work/{name}"), "old");
    }
    host.write("work/watcher.py", WATCHER);
    let vm = host.create("-v work:/work");
    let watcher = vm.detach("python3 /work/watcher.py");
    eventually("the files are cached", || host.path("work/ready").exists());
    vm.call("pause ID").succeeds();
    assert_eq!(host.read("work/dirty"), "Dld");

    // With the same length and time, only the pause can tell the guest that they may have changed.
    for name in ["opened", "mapped", "dirty"] {
        let file = File::options().write(true).open(host.path("work").join(name)).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"new", 0).unwrap();
        file.set_modified(modified).unwrap();
    }
    fs::rename(host.path("work/folder/removed"), host.path("work/folder/added")).unwrap();
    fs::set_permissions(host.path("work/folder"), Permissions::from_mode(0o711)).unwrap();
    vm.call("resume ID").succeeds();
    assert_eq!(vm.attach(watcher).succeeds(), "0o40711 b'new' b'new' b'new' ['added']\n");
    assert_eq!(host.read("work/dirty"), "new");
}

#[test]
fn a_fork_only_reads_unless_it_is_to_share_writes() {
    let host = Host::new();
    host.write("work/log", "");
    host.write("base/note", "base\n");
    let parent = host.create("-v work:/work -v base:/base:cow");
    start_logger(&parent);
    parent.sh("echo parent >>/base/note");

    let reader = parent.fork("");
    assert!(!log(&reader, "reader"));
    let wreck = "sudo mount -o remount,bind,rw /work; ! sudo rm /work/log && echo reader >>/base/note";
    assert_eq!(reader.sh(&format!("{wreck} && cat /work/log /base/note")), "first\nbase\nparent\nreader\n");

    let writer = parent.fork("--share-writes");
    assert!(log(&writer, "writer") && log(&parent, "parent"));
    assert_eq!(host.read("work/log"), "first\nwriter\nparent\n");
    assert_eq!(parent.sh("cat /base/note") + &host.read("base/note"), "base\nparent\nbase\n");
}

#[test]
fn a_restored_snapshot_gets_only_the_volumes_that_it_is_granted() {
    let host = Host::new();
    host.write("work/log", "");
    host.write("other/log", "other\n");
    let original = host.create("-v work:/work");
    start_logger(&original);
    original.save("logging");

    for (options, content) in [("", ""), ("-v other:/work", "other\n")] {
        let vm = host.create(&format!("--from logging {options}"));
        assert!(!log(&vm, "stranger"));
        assert_eq!(vm.sh("cat /work/log; true"), content);
    }
    assert!(log(&host.create("--from logging -v work:/work"), "granted"));
    assert_eq!(host.read("work/log") + &host.read("other/log"), "first\ngranted\nother\n");
}

#[test]
fn a_sandbox_is_saved_and_paused_while_it_waits_for_a_lock() {
    let host = Host::new();
    host.write("work/lock", "");
    let holder = host.create("-v work:/work");
    let vm = host.create("-v work:/work");
    let holding = holder.exec("").sh("flock /work/lock sh -c 'echo held; sleep 1000'").start();
    holding.prints("held");
    let waiter = vm.detach("flock /work/lock echo taken");
    // 73 is the number of flock(2).
    let is_waiting = || vm.sh("sudo grep -ls '^73 ' /proc/[0-9]*/syscall; true").contains("syscall");
    eventually("the command waits for the lock", is_waiting);

    vm.save("waiting");
    vm.call("pause ID").succeeds();
    vm.call("resume ID").succeeds();
    assert!(is_waiting());
    assert_eq!(vm.sh("ls /work"), "lock\n");
    holder.call("rm ID").succeeds();
    assert_eq!(vm.attach(waiter).succeeds(), "taken\n");
}
