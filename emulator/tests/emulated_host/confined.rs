//! What root in the confined host can reach of the real machine.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io, thread};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};
use tempfile::TempDir;
use thawbox_emulator::{Grant, immutable_path};
use thawbox_protocol::monitor::VolumeSpec;

use crate::host::{Host, block_on};

crate::tests![
    it_reaches_only_what_is_granted,
    overlapping_grants_add_up_and_each_ends_with_its_connection,
    a_single_file_follows_its_name_but_never_to_a_link_or_a_folder,
    protected_paths_stay_so_when_the_user_replaces_them,
    an_ordinary_user_gets_the_same_jail,
    without_namespaces_it_refuses_to_start,
];

/// Starts each script. `refuse` ends it if a command succeeds, and `await` waits until one does.
const PRELUDE: &str = r#"cd "$1"
    refuse() { if sh -c "$1" 2>/dev/null; then echo "allowed: $1" >&2; exit 1; fi; }
    await() { until sh -c "$1" 2>/dev/null; do sleep 0.1; done; }"#;

/// A scratch folder, in which each file holds its own name.
struct Files<'a> {
    host: &'a Host,
    folder: TempDir,
}

impl<'a> Files<'a> {
    fn new(host: &'a Host, names: &[&str]) -> Self {
        let parent = Path::new(env!("CARGO_TARGET_TMPDIR")).canonicalize().unwrap();
        let files = Self { host, folder: TempDir::new_in(parent).unwrap() };
        for name in names {
            files.replace(name, name);
        }
        files
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Gives the name to a new file, as an editor does.
    fn replace(&self, name: &str, line: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path("draft"), format!("{line}\n")).unwrap();
        fs::rename(self.path("draft"), self.path(name)).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn volume(&self, name: &str, writable: bool) -> VolumeSpec {
        let path = self.path(name);
        let file = path.file_name().filter(|_| path.is_file()).map(OsStr::as_bytes);
        VolumeSpec {
            name: name.into(),
            folder: if file.is_some() { path.parent().unwrap() } else { &path }.into(),
            file: file.map(|name| name.to_vec().into()),
            writable,
            quota: None,
            hidden: Vec::new(),
            read_only: Vec::new(),
        }
    }

    /// The grants last until the result is dropped.
    fn grant(&self, grants: &[Grant]) -> UnixStream {
        block_on(async {
            self.host.emulator.connect_with(grants, &|_| {}).await.unwrap().into_std().unwrap()
        })
    }

    fn grant_volume(&self, name: &str, writable: bool) -> UnixStream {
        self.grant(&[Grant::volume(&self.volume(name, writable))])
    }

    fn sh(&self, script: &str) -> String {
        self.host.sh(&format!("{PRELUDE}\n{script}"), self.folder.path())
    }
}

fn it_reaches_only_what_is_granted(host: &Host) {
    let names =
        ["home/paused", "home/audit/log", "home/blobs/used", "home/blobs/other", "input/data", "work/note"];
    let files = Files::new(host, &names);
    let socket = TempDir::new().unwrap();
    let _control = UnixListener::bind(socket.path().join("control")).unwrap();
    symlink(files.path("home"), files.path("work/link")).unwrap();
    let _grants = files.grant(&[
        Grant::immutable(&immutable_path(&files.path("home/blobs/used"))),
        Grant::volume(&files.volume("input", false)),
        Grant::volume(&files.volume("work", true)),
    ]);

    let listing = ".\n./home\n./home/blobs\n./home/blobs/used\n./input\n./input/data\n./work\n./work/link\n./work/note\n";
    assert_eq!(files.sh("find | sort"), listing);
    assert_eq!(files.sh(&format!("cd {:?}; find | sort", immutable_path(files.folder.path()))), listing);
    let script = format!(
        "refuse 'ls {socket:?}'; refuse 'ls {sockets:?}'; refuse 'cat work/link/paused'; refuse 'cat /etc/passwd'
        for file in home/blobs/used input/data /usr/bin/env; do
            refuse \"true >>$file\"; refuse \"touch $file\"
        done
        refuse 'rm input/data'; refuse 'mkdir input/new'; refuse 'mkdir new'; refuse 'ln input/data work/twin'
        refuse 'chmod u+s work/note'; refuse 'mknod work/device c 1 3'
        cat home/blobs/used input/data >>work/note",
        socket = socket.path(),
        sockets = host.broker_dir(),
    );
    files.sh(&script);
    assert_eq!(files.read("work/note"), "work/note\nhome/blobs/used\ninput/data\n");

    assert_qemu_is_jailed(host);
    // QEMU itself has no more files.
    let qemu = PathBuf::from(format!("/proc/{}/root", host.qemu_pid().as_raw_nonzero()));
    let find =
        |name: &str| Command::new("find").arg(qemu.join("")).args(["-path", name]).output().unwrap().stdout;
    let scratch = files.folder.path().file_name().unwrap().to_str().unwrap();
    let found = String::from_utf8(find(&format!("*/{scratch}/home/*"))).unwrap();
    let found: Vec<_> = found.lines().map(|path| path.rsplit_once("/home/").unwrap().1).collect();
    assert_eq!(found, ["blobs", "blobs/used"]);
}

fn assert_qemu_is_jailed(host: &Host) {
    let qemu = PathBuf::from(format!("/proc/{}", host.qemu_pid().as_raw_nonzero()));
    let read = |name: &str| fs::read_to_string(qemu.join(name)).unwrap();
    let status = read("status");
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    // Root keeps CAP_CHOWN, CAP_DAC_OVERRIDE and CAP_FOWNER.
    let kept = if rustix::process::geteuid().is_root() { 0b1011 } else { 0 };
    assert_eq!(u64::from_str_radix(field("CapPrm:"), 16).unwrap() & !kept, 0);
    assert_eq!([field("NoNewPrivs:"), field("Seccomp:")], ["1", "2"]);
    assert_eq!(read("environ"), "");
    assert_eq!(read("stat").rsplit_once(") ").unwrap().1.split(' ').nth(4), Some("0"), "it has a terminal");
    for namespace in ["ns/ipc", "ns/mnt", "ns/net"] {
        let own = Path::new("/proc/self").join(namespace);
        assert_ne!(qemu.join(namespace).read_link().unwrap(), own.read_link().unwrap());
    }

    let log = host.broker_dir().join(format!("{}.log", host.broker_pid().as_raw_nonzero()));
    for entry in fs::read_dir(qemu.join("fd")).unwrap() {
        let Ok(file) = entry.unwrap().path().read_link() else { continue };
        let text = file.to_str().unwrap();
        let has_no_name = !file.is_absolute() || text.ends_with(" (deleted)");
        assert!(has_no_name || file.starts_with("/export") || file == log, "it holds {text}");
    }
}

fn overlapping_grants_add_up_and_each_ends_with_its_connection(host: &Host) {
    let files = Files::new(host, &["work/note", "work/inner/note", "other/note"]);
    let _other = files.grant_volume("other", false);
    let inner = files.grant_volume("work/inner", true);
    files.sh("refuse 'cat work/note'; touch work/inner/note");

    let reader = files.grant_volume("work", false);
    files.sh("cat work/note; refuse 'touch work/note'; touch work/inner/note");
    let writer = files.grant_volume("work", true);
    // A mount in the way would make the link fail.
    files.sh("ln work/note work/inner/twin");
    assert_eq!(files.path("work/note").metadata().unwrap().nlink(), 2);

    drop(writer);
    files.sh("await '! touch work/note'; cat work/note; touch work/inner/note");
    drop(reader);
    files.sh("await '! cat work/note'; touch work/inner/note");
    drop(inner);
    assert_eq!(files.sh("await '! ls work'; ls"), "other\n");
    assert_eq!(files.read("work/inner/note") + &files.read("work/note"), "work/inner/note\nwork/note\n");
}

fn a_single_file_follows_its_name_but_never_to_a_link_or_a_folder(host: &Host) {
    let files = Files::new(host, &["settings/shared", "settings/key"]);
    let _grant = files.grant_volume("settings/shared", true);
    assert_eq!(files.sh("ls settings; refuse 'touch settings/new'"), "shared\n");
    files.replace("settings/shared", "replaced");
    files.sh("await 'grep -q replaced settings/shared'; echo back >>settings/shared");
    assert_eq!(files.read("settings/shared"), "replaced\nback\n");

    let shared = files.path("settings/shared");
    let makers: [fn(&Path) -> io::Result<()>; 2] = [|path| symlink("key", path), |path| fs::create_dir(path)];
    for make in makers {
        fs::remove_file(&shared).unwrap();
        make(&shared).unwrap();
        // Each new connection has the broker look at the real files again.
        host.sh(r#"! ls "$1""#, &shared);
    }
}

fn protected_paths_stay_so_when_the_user_replaces_them(host: &Host) {
    let files =
        Files::new(host, &["work/.env", "work/keys/private", "work/keys/public/key", "work/hooks/push"]);
    let paths = |names: &[&str]| names.iter().map(|name| Path::new(name).into()).collect();
    let volume = VolumeSpec {
        hidden: paths(&[".env", "keys", "later"]),
        read_only: paths(&["hooks"]),
        ..files.volume("work", true)
    };
    let _grants =
        files.grant(&[Grant::volume(&volume), Grant::volume(&files.volume("work/keys/public", false))]);
    let script =
        "cd work; refuse 'grep . .env'; refuse 'rm .env'; refuse 'cat keys/private'; refuse 'grep . later'
        refuse 'touch hooks/push'; refuse 'touch keys/new'; touch new; cat hooks/push keys/public/key";
    assert_eq!(files.sh(script), "work/hooks/push\nwork/keys/public/key\n");

    fs::rename(files.path("work/.env"), files.path("work/moved")).unwrap();
    files.replace("work/.env", "new secret");
    files.replace("work/later", "another");
    files.sh(script);
    assert_eq!(files.sh("cat work/moved"), "work/.env\n");

    let _whole = files.grant_volume("work", true);
    assert_eq!(files.sh("cat work/.env; rm -r work/keys/private work/.env"), "new secret\n");
}

/// Runs the first of these tests again, as a user who has no capability and owns this user's files.
fn an_ordinary_user_gets_the_same_jail(_: &Host) {
    // No account has this id.
    let id = 0x6000_0000 + std::process::id();
    let output = Command::new("unshare")
        .args([format!("--map-user={id}"), format!("--map-group={id}")])
        .arg(env::current_exe().unwrap())
        .args(["--exact", "it_reaches_only_what_is_granted"])
        .output()
        .unwrap();
    let _ = fs::remove_dir_all(format!("/dev/shm/thawbox-{id}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
}

fn without_namespaces_it_refuses_to_start(_: &Host) {
    let host = Host::new();
    let start = || {
        // As Docker's default filter does. The broker inherits it.
        let rules = BTreeMap::from([(libc::SYS_unshare, Vec::new())]);
        let refusal = libc::EPERM as u32;
        let filter = SeccompFilter::new(
            rules,
            SeccompAction::Allow,
            SeccompAction::Errno(refusal),
            TargetArch::x86_64,
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        host.connect(&|_| {}).unwrap_err().to_string()
    };
    let error = thread::scope(|scope| scope.spawn(start).join().unwrap());
    assert!(error.contains("cannot confine the emulated host: Operation not permitted"), "{error}");
    assert!(!host.emulator.is_running() && !host.emulator.clone().unconfined().is_running());
}
