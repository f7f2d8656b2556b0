//! Every kind of change comes out as the guest has it.

use crate::harness::{Entry, check, cleared, file, link, program};

fn noise(mut state: u64) -> impl Iterator<Item = u8> {
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    })
}

#[test]
fn an_edit_reads_as_git_would_write_it() {
    let after = [file("note", "one\n2\n")];
    let (summary, patch) = check(&[file("note", "one\ntwo\n")], &after, &after);
    assert_eq!((summary.files, summary.left_out), (1, 0));
    assert!(patch.starts_with("diff --git a/note b/note\nindex 814f4a42"), "{patch}");
    assert!(patch.ends_with(" 100644\n--- a/note\n+++ b/note\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n"), "{patch}");
}

#[test]
fn anything_can_become_anything() {
    let shapes: [fn(&str) -> Vec<Entry>; 14] = [
        |_| vec![],
        |path| vec![file(path, "")],
        |path| vec![program(path, "")],
        |path| vec![file(path, "one\ntwo\n")],
        |path| vec![program(path, "one\ntwo\n")],
        |path| vec![file(path, "one\ntwo")],
        |path| vec![file(path, "one\r\ntwo\rthree\r\n")],
        |path| vec![file(path, b"-- a\n\\ b\n\n\xff \n")],
        |path| vec![file(path, "\0one")],
        |path| vec![program(path, "\0two")],
        |path| vec![link(path, "one\ntwo")],
        |path| vec![link(path, "..")],
        |path| vec![file(format!("{path}/a"), "a\n"), link(format!("{path}/b/c"), "c")],
        |path| vec![file(format!("{path}/a/b"), "b\n"), file(format!("{path}/b"), "\0")],
    ];
    let mut before = vec![];
    let mut changes = vec![];
    let mut after = vec![];
    for (from, old) in shapes.iter().enumerate() {
        for (to, new) in shapes.iter().enumerate() {
            for clear in [true, false] {
                let path = format!("{from}-{to}-{clear}");
                let is_leaf = new(&path).first().is_some_and(|(first, _)| first.as_os_str() == &*path);
                before.extend(old(&path));
                changes.extend((clear || !is_leaf).then(|| cleared(&path)));
                changes.extend(new(&path));
                after.extend(new(&path));
            }
        }
    }
    assert_eq!(check(&before, &changes, &after).0.left_out, 0);
}

#[test]
fn random_edits_apply() {
    let text = |seed: u64| -> Vec<u8> {
        let lines = noise(7).zip(noise(seed)).take(20 + seed as usize % 90);
        lines
            .flat_map(|(line, edit)| {
                [b'a' + line % 4, b'\n'].repeat([0, 2].get(edit as usize % 24).map_or(1, |n| *n))
            })
            .collect()
    };
    let tree = |offset: u64| (0..300).map(|n| file(n.to_string(), text(n * 31 + offset))).collect::<Vec<_>>();
    check(&tree(1), &tree(100_000), &tree(100_000));
}

#[test]
fn odd_names_are_quoted() {
    let names: [&[u8]; 9] = [
        b"a b/c d",
        b" edges ",
        b"\xff\xfe",
        "é".as_bytes(),
        b"\n\t\r\x1b\x7f",
        b"\"",
        b"a\\b",
        b"-x",
        b"dev/null",
    ];
    let states: [fn(&[u8]) -> Entry; 4] =
        [|name| file(name, ""), |name| program(name, ""), |name| file(name, "a\n"), |name| file(name, "\0")];
    let mut before = vec![];
    for state in states {
        let after = names.map(state);
        assert!(check(&before, &after, &after).1.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')));
        check(&after, &names.map(cleared), &[]);
        before = after.into();
    }
}

#[test]
fn large_files_are_binary() {
    let text = "line\n".repeat(1 << 20);
    let random = noise(1).take(300_001).collect::<Vec<_>>();
    let before = [file("gone", &text), file("grown", &text), file("same", &text), file("shrunk", &text)];
    let after =
        [file("grown", text.clone() + "x"), file("new", random), file("same", &text), file("shrunk", "x")];
    let (summary, patch) = check(&before, &[&[cleared("gone")], &after[..]].concat(), &after);
    assert_eq!((summary.files, patch.matches("GIT binary patch").count()), (4, 4));
}

#[test]
fn a_diff_that_runs_out_of_time_is_still_right() {
    let tree = |seed| [file("a", noise(seed).take(300_000).map(|n| format!("{n}\n")).collect::<String>())];
    check(&tree(1), &tree(2), &tree(2));
}

#[test]
fn what_is_put_back_is_no_change() {
    let tree = [file("a/b/c", "c"), link("a/d", "b"), program("a/e", "\0"), file("f", "")];
    let changes = [&[cleared("a"), cleared("f/g"), cleared("missing")], &tree[..3]].concat();
    assert_eq!(check(&tree, &changes, &tree), Default::default());
}

#[test]
fn a_path_through_a_link_replaces_the_link() {
    let kept = file("real/key", "secret\n");
    let one = file("door/key", "1\n");
    let two = file("door/more/key", "2\n");
    let before = [link("door", "real"), kept.clone()];
    let (summary, patch) = check(&before, &[one.clone(), two.clone()], &[one, two, kept]);
    assert!(summary.files == 3 && !patch.contains("secret"), "{patch}");
    assert_eq!(check(&before, &[cleared("door/key")], &before), Default::default());
}
