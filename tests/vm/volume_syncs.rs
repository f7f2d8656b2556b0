//! A volume on a disk whose syncs take as long as the test likes.

use std::ffi::OsStr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Config, FileAttr, FileHandle, FileType, Filesystem, Generation, INodeNo, ReplyAttr, ReplyEmpty,
    ReplyEntry, Request,
};

use crate::harness::{Host, SMALL, eventually};

/// Has a file under every name, and answers no sync by itself.
struct SlowDisk(Arc<Mutex<Vec<ReplyEmpty>>>);

fn attributes(ino: INodeNo) -> FileAttr {
    FileAttr {
        ino,
        kind: if ino == INodeNo::ROOT { FileType::Directory } else { FileType::RegularFile },
        perm: 0o777,
        nlink: 1,
        uid: rustix::process::getuid().as_raw(),
        gid: rustix::process::getgid().as_raw(),
        size: 0,
        blocks: 0,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

impl Filesystem for SlowDisk {
    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&Duration::ZERO, &attributes(INodeNo(2)), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&Duration::ZERO, &attributes(ino));
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.0.lock().unwrap().push(reply);
    }
}

#[test]
fn a_slow_sync_holds_up_only_its_caller_and_reports_its_result() {
    // Its own emulated host, which starts after the mount and so sees it.
    let host = Host::isolated();
    host.write("fast/file", "shared\n");
    std::fs::create_dir(host.path("slow")).unwrap();
    let syncs = Arc::default();
    let _mount =
        fuser::spawn_mount(SlowDisk(Arc::clone(&syncs)), host.path("slow"), &Config::default()).unwrap();
    let next_sync = || {
        eventually("a sync reaches the disk", || !syncs.lock().unwrap().is_empty());
        syncs.lock().unwrap().remove(0)
    };
    let vm = host.create(&format!("--cold {SMALL} -v slow:/slow:ro -v fast:/fast"));
    let pid = vm.detach("sync /slow/file");
    let held = next_sync();
    assert_eq!(vm.sh("cat /fast/file >note; sync note; cat note"), "shared\n");
    let fork = vm.fork("");
    assert!(vm.command(pid)["exit_code"].is_null());

    held.ok();
    assert_eq!(vm.await_end(pid)["exit_code"], 0);
    // This disk cannot show that the file is still the same one, so the fork's sync cannot be repeated.
    fork.attach(pid).exits(1).says("Stale file handle");
    let pid = vm.detach("sync /slow/file");
    next_sync().error(fuser::Errno::EIO);
    vm.attach(pid).exits(1).says("Input/output error");
    for vm in [vm, fork] {
        vm.call("rm ID").succeeds();
    }
}
