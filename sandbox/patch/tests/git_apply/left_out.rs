//! What a patch must not or cannot hold is counted, and the rest still applies.

use rustix::fs::{CWD, FileType, Mode, mknodat};
use thawbox_patch::{Base, Error};

use crate::harness::{apply, check, cleared, file, link, plant, replay, stream, whole};

#[test]
fn protected_paths_are_neither_changed_nor_shown() {
    let kept = [file(".env", "secret\n"), file("app/keys/one", "secret\n")];
    let protected = [".env".into(), "./app/keys/".into(), "not/yet".into()];
    for (changes, left_out) in [
        (vec![cleared(".env"), cleared("app/keys/one")], 2),
        (vec![file(".env", "public\n"), file(".ENV", "x"), file("App/Keys/two", "x")], 3),
        (vec![file(".env/inner", "x")], 2),
        (vec![cleared("app")], 1),
        (vec![link("app", "elsewhere")], 2),
        (vec![link("NOT", "app"), file("not/yet/x", "x")], 2),
        (vec![cleared("app"), kept[1].clone(), kept[0].clone(), cleared("not/yet")], 0),
    ] {
        let neighbour = file(".envy", "new\n");
        let gone = file("app/code", "old\n");
        let folder = plant(&[&kept[..], &[gone]].concat());
        let changes = [&changes[..], std::slice::from_ref(&neighbour)].concat();
        let sweeps = changes.iter().any(|(path, _)| path.as_os_str() == "app");
        let changes = changes.into_iter().chain((!sweeps).then(|| cleared("app/code"))).collect::<Vec<_>>();
        let base = Base { protected: &protected, ..whole(&folder) };
        let (summary, patch) = apply(&base, &changes, &[&kept[..], &[neighbour]].concat());
        assert_eq!((summary.files, summary.left_out), (2, left_out), "{changes:?}");
        assert!(!patch.contains("secret"), "{patch}");
    }
}

#[test]
fn names_that_git_refuses_are_left_out() {
    let names = [".git/hooks/\x1b[2J", "a/.GIT/x", "b/.git", "git~1/x", ".git. /x", ".git:x", "c\\.git"];
    let links = [".gitmodules", "d/.gitmodules/x", "GITMOD~1", "gi7eb~10"];
    let after = [file(".gitignore", "x\n"), file(".github/x", "x\n"), file("e/.gitmodules", "")];
    let changes =
        [&names.map(|name| file(name, "x"))[..], &links.map(|name| link(name, "x")), &after].concat();
    let (summary, _) = check(&[], &changes, &after);
    assert_eq!((summary.files, summary.left_out, summary.left_out_examples.len()), (3, 11, 5));
    assert_eq!(summary.left_out_examples[0], ".git/hooks/\\u{1b}[2J");
}

#[test]
fn a_single_file_keeps_its_neighbours_private() {
    let folder = plant(&[file("shared", "old\n"), file("other", "secret\n"), file("third", "secret\n")]);
    let base = Base { only: Some("shared".as_ref()), ..whole(&folder) };
    let changes = [file("other", "x"), file("shared", "new\n"), cleared("third")];
    let after = [file("shared", "new\n"), file("other", "secret\n"), file("third", "secret\n")];
    let (summary, patch) = apply(&base, &changes, &after);
    assert_eq!((summary.files, summary.left_out_examples), (1, vec!["other".to_owned()]));
    assert!(!patch.contains("secret"), "{patch}");
}

#[test]
fn nothing_is_put_where_git_cannot_make_room() {
    let folder = plant(&[file("clone/.git/HEAD", "x"), file("clone/code", "x")]);
    std::fs::create_dir_all(folder.path().join("nest/empty")).unwrap();
    std::fs::create_dir(folder.path().join("empty")).unwrap();
    for name in ["fifo", "pipe"] {
        mknodat(CWD, folder.path().join(name), FileType::Fifo, Mode::RWXU, 0).unwrap();
    }
    for name in ["clone", "fifo", "nest", "pipe/x"] {
        let mut patch = Vec::new();
        let refusal = replay(&stream(&[file(name, "new")]), &whole(&folder), &mut patch);
        assert!(matches!(refusal, Err(Error::Blocked(paths)) if paths == name) && patch.is_empty(), "{name}");
    }
    let after = [file("clone/.git/HEAD", "x"), file("clone/code", "x"), file("empty", "new")];
    apply(&whole(&folder), &[file("empty", "new")], &after);
}
