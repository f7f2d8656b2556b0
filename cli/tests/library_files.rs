//! The library's operations on single files, on real VMs.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use thawbox_sandbox::files::{Change, Kind, Watch, Watcher};
use thawbox_sandbox::{Command, Config, Error, Host, Sandbox, Size, Volume};

const MIB: usize = 1 << 20;
/// Enough to wait for a base snapshot on a busy emulated host.
const TIMEOUT: Duration = Duration::from_secs(300);

type Outcome<T = ()> = Result<T, Error>;

/// Starts a small sandbox whose `/shared` is the folder `shared` in `scratch`, with a quota of 1 MiB.
/// `/cow` is that folder too, copy-on-write.
async fn start(scratch: &TempDir, sudo: bool) -> Outcome<(Host, Sandbox)> {
    let programs = Path::new(env!("CARGO_BIN_EXE_thawbox")).parent().unwrap();
    let host = Host::with_programs_in(programs)?.with_home(&scratch.path().join("home"))?;
    let mut volume = Volume::new(scratch.path().join("shared"), "/shared");
    fs::create_dir(&volume.source).unwrap();
    let mut cow = Volume::new(&volume.source, "/cow");
    cow.cow = true;
    volume.quota = Some(Size(1 << 20));
    let mut config = Config::default();
    (config.memory, config.disk) = (Some(Size(64 << 20)), Some(Size(128 << 20)));
    (config.volumes, config.sudo) = (vec![volume, cow], Some(sudo));
    let sandbox = host.start(&config).await?;
    Ok((host, sandbox))
}

fn run(story: impl Future<Output = Outcome>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, story).await }).unwrap().unwrap();
}

async fn sh(sandbox: &Sandbox, script: &str) -> Outcome<String> {
    let output = sandbox.exec(&Command::new(["sh", "-ec", script])).await?.output().await?;
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[track_caller]
fn kind<T>(outcome: Outcome<T>) -> ErrorKind {
    match outcome.map(drop) {
        Err(Error::File(kind, _)) => kind,
        other => panic!("expected an error about a file, got {other:?}"),
    }
}

fn told(changes: &[Change]) -> Vec<String> {
    changes.iter().map(|change| format!("{:?} {}", change.kind, change.name.display())).collect()
}

async fn await_change(watcher: &mut Watcher, wanted: &str) -> Outcome {
    while !told(&watcher.changes(true).await?).iter().any(|change| change == wanted) {}
    Ok(())
}

#[track_caller]
fn assert_has(record: &Value, wanted: Value, context: impl Debug) {
    for (key, value) in wanted.as_object().unwrap() {
        assert_eq!(&record[key], value, "{key} of {context:?} in {record}");
    }
}

#[test]
fn files_are_read_written_moved_watched_and_recorded() {
    run(async {
        let scratch = TempDir::new().unwrap();
        let (host, sandbox) = start(&scratch, true).await?;
        content(&sandbox).await?;
        folders(&sandbox).await?;
        permissions(&sandbox).await?;
        volumes(&sandbox, &scratch.path().join("shared")).await?;
        watches(&sandbox).await?;
        dropped_writers(&sandbox).await?;
        full_disk(&sandbox).await?;
        host.remove(sandbox.id()).await?;
        records(&host, sandbox.id())
    });
}

#[test]
fn nothing_is_privileged_without_sudo() {
    run(async {
        let scratch = TempDir::new().unwrap();
        let (_host, sandbox) = start(&scratch, false).await?;
        assert_eq!(
            kind(sandbox.files().privileged().write("/etc/new", b"").await),
            ErrorKind::PermissionDenied
        );
        Ok(())
    });
}

#[test]
fn a_cow_volume_is_watched_like_the_disk() {
    run(async {
        let scratch = TempDir::new().unwrap();
        let (_host, sandbox) = start(&scratch, true).await?;
        let mut watcher = sandbox.files().watch("/cow", Watch::default()).await?;
        sh(&sandbox, "echo text >/cow/new").await?;
        await_change(&mut watcher, "Write new").await
    });
}

async fn content(sandbox: &Sandbox) -> Outcome {
    let files = sandbox.files();
    let info = files.write("notes/today", b"hello").await?;
    assert_eq!((info.path.to_str(), info.size, info.mode), (Some("/home/user/notes/today"), 5, 0o644));
    assert_eq!([info.name, info.owner, info.group], ["today", "user", "user"]);
    assert_eq!(files.read("~/x/../notes/today").await?, b"hello");

    let large: Vec<_> = (0..MIB + 1).map(|index| (index % 251) as u8).collect();
    let labels = BTreeMap::from([("author".to_owned(), "ada".to_owned())]);
    let mut writer = files.create("notes/today", &labels).await?;
    for piece in large.chunks(100_000) {
        writer.write(piece).await?;
    }
    assert_eq!(writer.finish().await?.labels, labels);
    assert!(files.read("notes/today").await? == large);
    assert!(files.write("notes/today", b"").await?.labels.is_empty());
    assert_eq!(files.open("notes/today").await?.next().await?, None);

    assert!(files.read("/proc/version").await?.starts_with(b"Linux"));
    sh(sandbox, "mkfifo pipe; truncate -s 65M sparse; ln -s notes link").await?;
    assert_eq!(kind(files.read("missing").await), ErrorKind::NotFound);
    assert_eq!(kind(files.read("sparse").await), ErrorKind::FileTooLarge);
    assert_eq!(kind(files.open("").await), ErrorKind::IsADirectory);
    assert_eq!(kind(files.write("notes", &large).await), ErrorKind::IsADirectory);
    for odd in ["pipe", "/dev/zero"] {
        assert_eq!(kind(files.open(odd).await), ErrorKind::InvalidInput);
    }
    Ok(())
}

async fn folders(sandbox: &Sandbox) -> Outcome {
    let files = sandbox.files();
    let info = files.create_dir("notes/a/b").await?;
    assert_eq!((info.kind, info.mode), (Kind::Folder, 0o755));
    assert_eq!(kind(files.create_dir("notes/a").await), ErrorKind::AlreadyExists);
    assert_eq!(kind(files.list("notes/today", 1).await), ErrorKind::NotADirectory);
    let link = files.stat("link").await?;
    assert_eq!(
        (link.kind, link.is_link, link.link_target),
        (Kind::Folder, true, Some("/home/user/notes".into()))
    );

    assert_eq!(files.rename("notes/today", "notes/c/d").await?.name, "d");
    let paths: Vec<_> = files.list("link", 2).await?.into_iter().map(|info| info.path).collect();
    assert_eq!(paths, ["a", "a/b", "c", "c/d"].map(|name| Path::new("/home/user/link").join(name)));
    files.remove("notes").await?;
    assert_eq!(files.stat("link").await?.kind, Kind::Link);
    Ok(())
}

async fn permissions(sandbox: &Sandbox) -> Outcome {
    let files = sandbox.files();
    let refusal = files.write("/etc/new/file", b"x").await.unwrap_err();
    assert!(refusal.to_string().starts_with("cannot write /etc/new/file: Permission denied"), "{refusal}");
    assert_eq!(files.clone().privileged().write("/etc/new/file", b"x").await?.owner, "user");
    assert_eq!(kind(files.read("/etc/shadow").await), ErrorKind::PermissionDenied);
    assert!(files.clone().privileged().read("/etc/shadow").await?.starts_with(b"root:"));
    let info = files.clone().user("root").write("~/file", b"x").await?;
    assert_eq!((info.path.to_str(), info.owner.as_str()), (Some("/root/file"), "root"));
    assert_eq!(kind(files.user("nobody-at-all").stat("/").await), ErrorKind::InvalidInput);
    Ok(())
}

async fn volumes(sandbox: &Sandbox, shared: &Path) -> Outcome {
    let files = sandbox.files();
    files.write("tree/inner/file", b"kept").await?;
    files.rename("link", "tree/link").await?;
    files.rename("tree", "/shared/new/tree").await?;
    assert_eq!(fs::read_link(shared.join("new/tree/link")).unwrap(), Path::new("notes"));
    assert_eq!(kind(files.stat("tree").await), ErrorKind::NotFound);

    for path in ["/shared/new/tree/inner/file", "/shared/large"] {
        assert_eq!(kind(files.write(path, &vec![1; MIB + 1]).await), ErrorKind::QuotaExceeded);
    }
    assert_eq!(kind(files.rename("sparse", "/shared/large").await), ErrorKind::QuotaExceeded);
    assert_eq!(files.stat("sparse").await?.size, 65 << 20);
    assert_eq!(fs::read(shared.join("new/tree/inner/file")).unwrap(), b"kept");
    assert!(!shared.join("large").exists());

    assert_eq!(kind(files.watch("/shared", Watch::default()).await), ErrorKind::InvalidInput);
    files.watch("/shared", Watch { allow_remote: true, ..Watch::default() }).await.map(drop)
}

async fn watches(sandbox: &Sandbox) -> Outcome {
    let files = sandbox.files();
    assert_eq!(kind(files.watch("missing", Watch::default()).await), ErrorKind::NotFound);
    assert_eq!(kind(files.watch("sparse", Watch::default()).await), ErrorKind::NotADirectory);
    let mut watcher =
        files.watch("", Watch { recursive: true, with_info: true, allow_remote: false }).await?;
    // A wait that is cancelled holds up no later call.
    assert!(tokio::time::timeout(Duration::ZERO, watcher.changes(true)).await.is_err());
    assert_eq!(watcher.changes(false).await?, []);

    files.write("seen", b"one").await?;
    assert_eq!(told(&watcher.changes(false).await?), ["Create seen", "Chmod seen", "Write seen"]);
    let info = files.write("seen", b"three").await?;
    let changes = watcher.changes(false).await?;
    assert_eq!((told(&changes), &changes[0].info), (vec!["Write seen".to_owned()], &Some(info)));
    files.rename("seen", "moved").await?;
    assert_eq!(told(&watcher.changes(false).await?), ["Rename seen", "Create moved"]);
    files.write("deep/er/file", b"x").await?;
    await_change(&mut watcher, "Write deep/er/file").await
}

async fn dropped_writers(sandbox: &Sandbox) -> Outcome {
    let files = sandbox.files();
    files.write("drops/old", b"old").await?;
    let mut watcher = files.watch("drops", Watch::default()).await?;
    let mut writers = Vec::new();
    for path in ["drops/old", "drops/new"] {
        let mut writer = files.create(path, &BTreeMap::new()).await?;
        writer.write(&vec![1; MIB / 2]).await?;
        writers.push(writer);
    }
    await_change(&mut watcher, "Write new").await?;
    drop(writers);
    await_change(&mut watcher, "Remove new").await?;
    assert_eq!(files.read("drops/old").await?, b"old");
    Ok(())
}

async fn full_disk(sandbox: &Sandbox) -> Outcome {
    let files = sandbox.files();
    sh(sandbox, "fallocate -l $(($(stat -f -c '%f * %S' .) - 1048576)) filler 2>/dev/null || true").await?;
    for path in ["drops/old", "drops/huge"] {
        let mut writer = files.create(path, &BTreeMap::new()).await?;
        assert_eq!(kind(writer.write(&vec![1; 64 * MIB]).await), ErrorKind::StorageFull);
    }
    assert_eq!(sh(sandbox, "ls drops; cat drops/old").await?, "old\nold");
    Ok(())
}

fn records(host: &Host, id: &str) -> Outcome {
    let (mut log, mut records) = (host.audit(id)?, Vec::<Value>::new());
    while let Some(line) = log.next_line()? {
        records.push(serde_json::from_str(&line).unwrap());
    }
    let first = |event: &str, key: &str, value: Value| {
        let record = records.iter().find(|record| record["event"] == event && record[key] == value);
        record.unwrap_or_else(|| panic!("no {event} has the {key} {value}"))
    };
    let missing = "cannot read /home/user/missing: No such file or directory (os error 2)";
    for (path, direction, outcome) in [
        ("notes/today", "in", json!({ "bytes": 5, "error": null })),
        ("~/x/../notes/today", "out", json!({ "bytes": 5, "error": null })),
        ("missing", "out", json!({ "bytes": 0, "error": missing })),
        ("drops/new", "in", json!({ "error": "it was broken off" })),
    ] {
        let transfer = first("transfer", "path", json!(path));
        assert_eq!(transfer["direction"], direction);
        assert_has(first("transferred", "transfer", transfer["seq"].clone()), outcome, path);
    }
    for wanted in [
        json!({ "op": "mkdir", "path": "notes/a/b" }),
        json!({ "op": "rename", "path": "notes/today", "to": "notes/c/d" }),
        json!({ "op": "delete", "path": "notes" }),
    ] {
        assert_has(first("change", "op", wanted["op"].clone()), wanted, "a change");
    }
    Ok(())
}
