//! What a monitor that has been taken over would try, against scratch files and the tests' own processes.
//! Each layer but seccomp is tested before the thread has its filter, so that it has to hold alone.
#![allow(unsafe_code, reason = "forks, and makes raw system calls")]

mod child;

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::UNIX_EPOCH;

use child::User;
use landlock::{AccessFs, Ruleset, RulesetAttr, RulesetCreated};
use libc::c_long;
use rustix::process::{Uid, geteuid, getuid};
use rustix::thread::{capabilities, no_new_privs, set_thread_uid};
use thawbox_protocol::monitor::VolumeSpec;
use thawbox_protocol::monitor::jail::{Confinement, Isolation, Jail};
use thawbox_protocol::mux::{Mux, Side};
use thawbox_vmm::jail::{self, JailBuilder, Role, SeccompGuard};
use thawbox_vmm::log;

const ROLES: [Role; 5] = [Role::Main, Role::Vcpu, Role::Stream, Role::Pager, Role::VolumeWorker];

#[track_caller]
fn refused<T>(outcome: io::Result<T>, kind: ErrorKind) {
    assert_eq!(
        outcome.map(drop).map_err(|error| error.kind()),
        Err(kind),
        "at {}",
        std::panic::Location::caller()
    );
}

fn call(number: c_long, [first, second, third, fourth]: [c_long; 4]) -> io::Result<c_long> {
    // SAFETY: no caller passes a pointer but the null one.
    let result = unsafe { libc::syscall(number, first, second, third, fourth, 0, 0) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Whether seccomp kills a thread that makes this call. If it does not, the arguments make the call do nothing.
fn is_fatal(user: &User, volumes: &[VolumeSpec], role: Role, number: c_long, arguments: [c_long; 4]) -> bool {
    let attempt = || {
        user.jail(volumes, || ());
        SeccompGuard::new(role).apply();
        let _ = call(number, arguments);
    };
    user.run(attempt).inspect(|signal| assert_eq!(*signal, libc::SIGSYS)).is_some()
}

#[test]
fn seccomp_kills_any_thread_that_reaches_for_the_network_a_program_or_another_process() {
    let user = User::all().remove(0);
    let tests = std::process::id().into();
    let private = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS).into();
    for role in ROLES {
        let is_fatal = |number, arguments| is_fatal(&user, &[user.volume(true)], role, number, arguments);
        assert!(!is_fatal(libc::SYS_mmap, [0, 0, libc::PROT_WRITE.into(), private]), "{role:?}");
        for (number, arguments) in [
            (libc::SYS_socket, [-1; 4]),
            (libc::SYS_execve, [0; 4]),
            (libc::SYS_clone3, [0; 4]),
            (libc::SYS_clone, [libc::CLONE_THREAD.into(), 0, 0, 0]),
            (libc::SYS_kill, [tests, 0, 0, 0]),
            (libc::SYS_tgkill, [tests, tests, 0, 0]),
            (libc::SYS_ptrace, [-1; 4]),
            (libc::SYS_process_vm_writev, [0; 4]),
            (libc::SYS_io_uring_setup, [0; 4]),
            (libc::SYS_unshare, [0; 4]),
            (libc::SYS_mprotect, [0; 4]),
            (libc::SYS_mmap, [0, 0, libc::PROT_EXEC.into(), private]),
            (libc::SYS_mmap, [0, 0, libc::PROT_WRITE.into(), libc::MAP_SHARED.into()]),
            (libc::SYS_ioctl, [-1, libc::TIOCSTI as c_long, 0, 0]),
            (libc::SYS_fcntl, [-1, libc::F_SETOWN.into(), 0, 0]),
            (libc::SYS_fchmodat, [-1, 0, 0o4755, 0]),
        ] {
            assert!(is_fatal(number, arguments), "{role:?} survived call {number}");
        }
    }
}

#[test]
fn seccomp_gives_each_thread_only_its_own_calls_and_paths_only_with_shares() {
    let user = User::all().remove(0);
    let survivors = |volumes: &[VolumeSpec], number, arguments| {
        let roles = ROLES.into_iter().filter(|role| !is_fatal(&user, volumes, *role, number, arguments));
        format!("{:?}", roles.collect::<Vec<_>>())
    };
    let read_only = [user.volume(false)];
    let writable = [user.volume(true)];
    let kvm_run = [-1, 0xae80, 0, 0];
    let uffdio_copy = [-1, 0xc028_aa03, 0, 0];
    assert_eq!(survivors(&[], libc::SYS_ioctl, kvm_run), "[Vcpu]");
    assert_eq!(survivors(&[], libc::SYS_ioctl, uffdio_copy), "[Pager]");
    for number in [libc::SYS_openat, libc::SYS_statx] {
        assert_eq!(survivors(&[], number, [-1, 0, 0, 0]), "[]");
        assert_eq!(survivors(&read_only, number, [-1, 0, 0, 0]), "[Main]");
    }
    for number in [libc::SYS_unlinkat, libc::SYS_fchmodat, libc::SYS_utimensat] {
        assert_eq!(survivors(&read_only, number, [-1, 0, 0, 0]), "[]");
        assert_eq!(survivors(&writable, number, [-1, 0, 0, 0]), "[Main]");
    }
}

#[test]
fn every_thread_can_log_with_its_filter_applied() {
    let user = User::all().remove(0);
    for role in ROLES {
        let (mut reader, writer) = io::pipe().unwrap();
        user.check(|| {
            log::send_to(Mux::blocking(Side::Child, writer));
            user.jail(&[], || ());
            SeccompGuard::new(role).apply();
            log::warn("a warning");
        });
        let mut frames = [0; 256];
        let length = reader.read(&mut frames).unwrap();
        assert!(frames[..length].ends_with(b"a warning\n"), "{role:?}");
    }
}

#[test]
fn landlock_lets_no_file_be_opened_made_or_removed_and_no_connection_be_made() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    for user in User::all() {
        let snapshot = user.path("snapshot");
        let new = user.path("new");
        user.check(|| {
            let (file, _) = user.jail(&[], || File::open(&snapshot).unwrap());
            refused(fs::read(&snapshot), ErrorKind::PermissionDenied);
            refused(
                fs::write(format!("/proc/self/fd/{}", file.as_raw_fd()), ""),
                ErrorKind::PermissionDenied,
            );
            refused(fs::write(&new, ""), ErrorKind::PermissionDenied);
            refused(fs::remove_file(&snapshot), ErrorKind::PermissionDenied);
            refused(TcpStream::connect(listener.local_addr().unwrap()), ErrorKind::PermissionDenied);
        });
        assert_eq!(fs::read_to_string(snapshot).unwrap(), "snapshot");
    }
}

#[test]
fn no_other_process_of_the_same_user_can_be_signalled_or_traced() {
    for user in User::all() {
        let mut command = Command::new("cat");
        if geteuid().is_root() {
            command.uid(user.id).gid(user.id);
        }
        let mut neighbour = command.stdin(Stdio::piped()).spawn().unwrap();
        let pid = neighbour.id().into();
        user.check(|| {
            call(libc::SYS_kill, [pid, 0, 0, 0]).unwrap();
            user.jail(&[], || ());
            refused(call(libc::SYS_kill, [pid, 0, 0, 0]), ErrorKind::PermissionDenied);
            refused(
                call(libc::SYS_ptrace, [libc::PTRACE_SEIZE.into(), pid, 0, 0]),
                ErrorKind::PermissionDenied,
            );
            refused(File::open(format!("/proc/{pid}/mem")), ErrorKind::PermissionDenied);
        });
        neighbour.kill().and_then(|()| neighbour.wait()).unwrap();
    }
}

#[test]
fn root_and_its_capabilities_are_gone_for_good() {
    for user in User::all() {
        for volumes in [vec![], vec![user.volume(true)]] {
            user.check(|| {
                user.jail(&volumes, || ());
                assert!(!getuid().is_root() && !geteuid().is_root() && no_new_privs().unwrap());
                assert!(capabilities(None).unwrap().permitted.is_empty());
                assert!(set_thread_uid(Uid::ROOT).is_err());
                refused(std::os::unix::fs::chroot("/"), ErrorKind::PermissionDenied);
            });
        }
    }
}

#[test]
fn with_shares_nothing_else_can_be_named_and_what_is_open_cannot_be_altered() {
    for user in User::all() {
        let snapshot = user.path("snapshot");
        user.check(|| {
            let (file, volume) = user.jail(&[user.volume(true)], || File::open(&snapshot).unwrap());
            fs::write(volume.join("new"), "made")
                .and_then(|()| fs::rename(volume.join("new"), volume.join("file")))
                .unwrap();
            for path in
                [&snapshot, &volume.join("../snapshot"), Path::new("/proc/self/exe"), Path::new("/etc")]
            {
                refused(fs::metadata(path), ErrorKind::NotFound);
            }
            let alias = format!("/proc/self/fd/{}", file.as_raw_fd());
            refused(
                fs::set_permissions(&alias, Permissions::from_mode(0o000)),
                ErrorKind::ReadOnlyFilesystem,
            );
            refused(file.set_modified(UNIX_EPOCH), ErrorKind::ReadOnlyFilesystem);
            assert!(fs::write(&alias, "").is_err());
        });
        assert_eq!(
            [snapshot, user.path("share/file")].map(|path| fs::read_to_string(path).unwrap()),
            ["snapshot", "made"]
        );
    }
}

#[test]
fn a_read_only_share_stays_so_and_a_single_file_opens_no_other() {
    for user in User::all() {
        user.check(|| {
            let ((), volume) = user.jail(&[user.volume(false)], || ());
            assert_eq!(fs::read_to_string(volume.join("file")).unwrap(), "share/file");
            refused(
                fs::set_permissions(volume.join("file"), Permissions::from_mode(0o000)),
                ErrorKind::ReadOnlyFilesystem,
            );
            assert!(fs::write(volume.join("file"), "").is_err());
        });
        user.check(|| {
            let ((), volume) =
                user.jail(&[VolumeSpec { file: Some(b"file".to_vec().into()), ..user.volume(true) }], || ());
            fs::write(volume.join("file"), "changed").unwrap();
            refused(fs::read(volume.join("other")), ErrorKind::PermissionDenied);
            refused(fs::read_dir(&volume), ErrorKind::PermissionDenied);
        });
    }
}

/// AppArmor refuses the same step on Ubuntu 24.04: the first write to `/proc` from inside the namespace.
#[test]
fn where_a_user_namespace_cannot_be_used_the_monitor_stays_outside_it() {
    let user = User::all().pop().unwrap();
    user.check(|| {
        let namespace = || fs::read_link("/proc/self/ns/user").unwrap();
        let before = namespace();
        let rules = Ruleset::default().handle_access(AccessFs::WriteFile).and_then(Ruleset::create);
        rules.and_then(RulesetCreated::restrict_self).unwrap();
        let confinement = Confinement::default();
        let volumes = [user.volume(true)];
        let builder = JailBuilder::new(&confinement).with_volumes(&volumes, Path::new("/")).unwrap();
        assert_eq!((namespace(), getuid().as_raw()), (before, user.id));
        let (layer, cause) = builder.close(|_| Ok(())).unwrap().1.remove(0);
        assert_eq!(
            format!("{layer}: {cause}"),
            "mounts: cannot use a user namespace: Permission denied (os error 13)"
        );
    });
}

#[test]
fn a_leaked_descriptor_is_closed() {
    let user = User::all().remove(0);
    user.check(|| {
        let leaked = File::open(user.path("snapshot")).unwrap().into_raw_fd();
        jail::prepare();
        assert!(call(libc::SYS_fcntl, [leaked.into(), libc::F_GETFD.into(), 0, 0]).is_err());
    });
}

#[test]
fn a_missing_layer_is_reported_or_if_the_jail_is_strict_is_fatal() {
    let user = User::all().remove(0);
    let enter = |jail| {
        // Inside a jail, no cgroup can be made.
        user.jail(&[], || ());
        let confinement =
            Confinement { jail, isolation: Isolation { tasks: Some(100), ..Isolation::default() } };
        JailBuilder::new(&confinement).close(|_| Ok(()))
    };
    user.check(|| assert_eq!(enter(Jail::On).unwrap().1[0].0.name(), "cgroup"));
    user.check(|| assert!(enter(Jail::Strict).unwrap_err().to_string().contains("cgroup layer is missing")));
}
