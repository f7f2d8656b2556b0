//! A patch starts from what the guest started from, and holds only what is wanted.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use thawbox_guest_protocol::agent::{Bytes, Change};
use thawbox_guest_protocol::volumes::{Report, Stamp};
use thawbox_patch::{Base, Error, Filter, Repository, Summary, write_patch};
use thawbox_protocol::message::{receive, send};

use crate::harness::{cleared, file, plant, replay, repository, stream, try_git, whole};

/// A report, and the bytes that follow it.
type Version = (Report, String);
/// A path, its original and the guest's version.
type Edit = (&'static str, Version, Version);

fn absent() -> Version {
    (Report::Absent, String::new())
}

fn text(content: &str) -> Version {
    (Report::File { executable: false, size: content.len() as u64 }, content.into())
}

fn stamp(path: &Path) -> Version {
    let file = path.metadata().unwrap();
    let times = [(file.mtime(), file.mtime_nsec() as u64), (file.ctime(), file.ctime_nsec() as u64)];
    (Report::Stamp(Stamp::new(file.len(), times[0], times[1])), String::new())
}

fn added(path: &'static str) -> Edit {
    (path, absent(), text("new\n"))
}

/// Answers as an agent does, and returns the paths that it was asked for.
fn serve(mut host: UnixStream, edits: &[Edit]) -> io::Result<Vec<String>> {
    let versions = BTreeMap::from_iter(edits.iter().map(|(path, old, new)| (path.as_bytes(), [old, new])));
    send(&mut host, &Change::Listing)?;
    edits
        .iter()
        .try_for_each(|(path, ..)| send(&mut host, &Report::Path(path.as_bytes().to_vec().into())))?;
    send(&mut host, &Report::End)?;
    let mut asked = Vec::new();
    while let Ok(paths) = receive::<Vec<Bytes>>(&mut host) {
        for path in paths {
            for (report, content) in versions[&path[..]] {
                send(&mut host, report)?;
                host.write_all(content.as_bytes())?;
            }
            asked.push(String::from_utf8_lossy(&path).into());
        }
        send(&mut host, &Report::End)?;
    }
    Ok(asked)
}

struct Outcome {
    result: Result<Summary, Error>,
    patch: Vec<u8>,
    asked: Vec<String>,
}

fn diff(base: &Base, filter: &Filter, edits: &[Edit]) -> Outcome {
    let (guest, host) = UnixStream::pair().unwrap();
    thread::scope(|scope| {
        let agent = scope.spawn(|| serve(host, edits));
        let mut patch = Vec::new();
        let result = write_patch(guest, base, filter, &mut patch);
        assert!(result.is_ok() || patch.is_empty());
        Outcome { result, patch, asked: agent.join().unwrap().unwrap() }
    })
}

impl Outcome {
    fn applies_in(&self, folder: &Path) -> bool {
        assert!(self.result.is_ok(), "{:?}", self.result);
        try_git(folder, &["apply"], &self.patch).status.success()
    }

    fn paths(&self) -> Vec<&str> {
        self.result.as_ref().unwrap().changes.iter().map(|change| change.path.to_str().unwrap()).collect()
    }
}

#[test]
fn an_edit_on_the_host_survives() {
    let original = "1\n2\n3\n4\n5\n6\n7\n8\n";
    let folder = plant(&[file("both", format!("{original}host\n")), file("touched", "host\n")]);
    let edits = [
        ("both", text(original), text(&original.replace('1', "guest"))),
        ("touched", text("old\n"), text("old\n")),
    ];
    let outcome = diff(&whole(&folder), &Filter::default(), &edits);
    assert!(outcome.applies_in(folder.path()));
    assert_eq!(outcome.result.unwrap().changes[0].lines, Some((1, 1)));
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(read("both") + &read("touched"), "guest\n2\n3\n4\n5\n6\n7\n8\nhost\nhost\n");
}

#[test]
fn git_refuses_a_patch_that_meets_an_edit_on_the_host() {
    for (original, current) in [
        (text("old\n"), text("guest\n")),
        (text("old\n"), absent()),
        (text(""), absent()),
        (text(""), text("guest\n")),
        (text("\0old"), text("\0guest")),
        (text("\0old"), absent()),
        (absent(), text("guest\n")),
    ] {
        let folder = plant(&[file("file", "host\n")]);
        let outcome = diff(&whole(&folder), &Filter::default(), &[added("a"), ("file", original, current)]);
        assert!(!outcome.applies_in(folder.path()), "{}", String::from_utf8_lossy(&outcome.patch));
        assert_eq!(fs::read_to_string(folder.path().join("file")).unwrap(), "host\n");
        assert!(!folder.path().join("a").exists());
    }
}

#[test]
fn an_original_that_is_gone_is_a_conflict() {
    let folder = plant(&[file("changed", "old\n"), file("same", "old\n"), file("unread", "host\n")]);
    let edits = [
        ("changed", stamp(&folder.path().join("changed")), absent()),
        ("same", stamp(&folder.path().join("same")), absent()),
        ("unread", (Report::Unknown, String::new()), text("guest\n")),
    ];
    fs::write(folder.path().join("changed"), "the host's\n").unwrap();
    let outcome = diff(&whole(&folder), &Filter::default(), &edits);
    assert!(matches!(outcome.result, Err(Error::Conflict(paths)) if paths == "changed, unread"));

    let filter = Filter { exclude: vec!["changed".into(), "unread".into()], ..Filter::default() };
    assert!(diff(&whole(&folder), &filter, &edits).applies_in(folder.path()));
    assert!(!folder.path().join("same").exists());
}

#[test]
fn what_has_been_applied_is_not_repeated() {
    let folder = plant(&[file("edited", "old\n"), file("folder/inner", "old\n"), file("leaf", "old\n")]);
    let edits = [
        ("edited", text("old\n"), text("new\n")),
        added("folder"),
        ("folder/inner", text("old\n"), absent()),
        ("leaf", text("old\n"), absent()),
        added("leaf/inner"),
    ];
    assert!(diff(&whole(&folder), &Filter::default(), &edits).applies_in(folder.path()));
    assert_eq!(diff(&whole(&folder), &Filter::default(), &edits).result.unwrap(), Summary::default());
}

#[test]
fn a_file_does_not_take_the_place_of_a_folder_that_the_host_has_added_to() {
    let folder = plant(&[file("folder/old", "old\n"), file("folder/added", "host\n")]);
    let edits = [added("folder"), ("folder/old", text("old\n"), absent())];
    assert!(matches!(diff(&whole(&folder), &Filter::default(), &edits).result, Err(Error::Blocked(_))));
}

#[test]
fn a_file_under_a_link_is_refused() {
    let edits = [("a", absent(), (Report::Link(b"..".to_vec().into()), String::new())), added("a/b")];
    assert!(matches!(
        diff(&whole(&plant(&[])), &Filter::default(), &edits).result,
        Err(Error::Invalid { .. })
    ));
}

#[test]
fn a_patch_for_a_subfolder_applies_there_and_at_the_top_and_is_refused_elsewhere() {
    for (place, applies) in [("app", true), ("", true), ("docs", false), ("app/inner", false)] {
        let top = repository(&[file("app/inner/file", ""), file("docs/file", "")]);
        let app = top.path().join("app");
        let place = top.path().join(place);
        let [there, here] = [&app, &place].map(|folder| Repository::find(folder).unwrap());
        let base = Base { repository: Some(&there), applied_in: Some(&here), ..Base::new(&app) };
        let outcome = diff(&base, &Filter::default(), &[added("added")]);
        if applies {
            assert!(outcome.applies_in(&place) && app.join("added").exists());
        } else {
            assert!(matches!(outcome.result, Err(Error::Skipped { .. })));
        }
    }
}

#[test]
fn ignored_files_are_not_even_asked_for() {
    let rules = "*.log\nbuild/\n/app/scratch/\n";
    let top = repository(&[
        file(".gitignore", rules),
        file("app/.gitignore", "*.o\n"),
        file("app/tracked.log", "old\n"),
    ]);
    fs::create_dir_all(top.path().join(".git/info")).unwrap();
    fs::write(top.path().join(".git/info/exclude"), "private\n").unwrap();
    let edits = [
        (".gitignore", text("*.o\n"), text("!kept.log\n")),
        added(":(glob)odd"),
        added("build/deep/out"),
        added("kept.log"),
        added("main.o"),
        added("new.log"),
        added("private"),
        ("tracked.log", text("old\n"), text("new\n")),
        ("web/.gitignore", absent(), text("modules\n")),
        added("web/modules/index.js"),
    ];
    let diff_in = |folder: &str, filter: &Filter| {
        let folder = top.path().join(folder);
        fs::create_dir_all(&folder).unwrap();
        diff(
            &Base { repository: Some(&Repository::find(&folder).unwrap()), ..Base::new(&folder) },
            filter,
            &edits,
        )
    };
    let mut outcome = diff_in("app", &Filter::default());
    let wanted = [".gitignore", ":(glob)odd", "kept.log", "main.o", "tracked.log", "web/.gitignore"];
    outcome.asked.sort();
    assert_eq!(outcome.paths(), wanted);
    assert_eq!(outcome.asked, wanted);
    assert_eq!(outcome.result.unwrap().ignored, 4);

    let all = Filter { include_ignored: true, ..Filter::default() };
    assert_eq!(diff_in("app", &all).paths().len(), edits.len());
    let some =
        Filter { paths: vec!["web".into(), "main".into()], exclude: vec!["web/.gitignore".into()], ..all };
    assert_eq!(diff_in("app", &some).paths(), ["web/modules/index.js"]);
    // All of this folder is ignored, so it is no part of the repository.
    assert_eq!(diff_in("app/scratch", &Filter::default()).paths().len(), edits.len());
}

#[test]
fn an_agent_that_records_no_originals_does_not_undo_later_changes_on_the_host() {
    let folder = plant(&[file("edited", "host\n"), file("folder/added", "host\n")]);
    let wire = stream(&[file("edited", "guest\n"), cleared("folder")]);
    let now = SystemTime::now();
    let hour = Duration::from_secs(3600);
    let diff = |created| replay(&wire, &Base { created: Some(created), ..whole(&folder) }, &mut io::sink());
    assert!(matches!(diff(now - hour), Err(Error::Conflict(paths)) if paths == "edited, folder/added"));
    assert_eq!(diff(now + hour).unwrap().files, 2);
}
