//! An agent's answers about single files, as the public API gets them.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use thawbox_guest_protocol::agent::{Bytes, Failure, FailureKind};
use thawbox_guest_protocol::files::{self as wire, ChangeKind, Kind, MAX_LABELS, Message, Watch};
use thawbox_protocol::message::CHUNK;
use thawbox_sandbox::Error;
use thawbox_sandbox::files::{Files, Info};
use thawbox_test_support::{Input, pattern, reached};

const NAMES: [&str; 4] = ["a", "b c", "..d", "\x1b\n"];
const BAD_NAMES: [&str; 4] = ["", ".", "..", "a\0"];
/// The start of the year 10000.
const END_OF_TIME: u64 = 253_402_300_800;

#[derive(Clone, Copy)]
enum Call {
    Stat,
    List,
    Remove,
    Read,
    Write,
    Watch,
}

/// Makes one call about a file, which the agent answers nearly as it should.
pub fn files(data: &[u8]) {
    let mut input = Input::new(data);
    let call = input.pick(&[Call::Stat, Call::List, Call::Remove, Call::Read, Call::Write, Call::Watch]);
    let mut stream = Vec::new();
    for usual in answers(call, &mut input) {
        let message = if input.one_in(16) { stray(&mut input) } else { usual };
        stream.extend(input.message(&message));
        if let Message::Data(length) = message {
            stream.extend(pattern(0, (length as usize).min(CHUNK + 1)));
        }
    }
    if input.one_in(16) {
        stream.truncate(input.below(stream.len() as u64) as usize);
    }
    super::agent::converse(&stream, "refused file", async |sandbox| make_call(&sandbox.files(), call).await);
}

async fn make_call(files: &Files, call: Call) -> Result<(), Error> {
    match call {
        Call::Stat => check(&files.stat("a").await?),
        Call::List => {
            for info in files.list("a", 2).await? {
                check(&info);
            }
        }
        Call::Remove => files.remove("a").await?,
        Call::Write => check(&files.write("a", pattern(0, CHUNK + 1)).await?),
        Call::Read => {
            let mut reader = files.open("a").await?;
            let mut total = 0;
            check(reader.info());
            while let Some(piece) = reader.next().await? {
                total += piece.len() as u64;
                assert!((1..=CHUNK).contains(&piece.len()));
                assert!(reader.info().size == 0 || total <= reader.info().size, "a file exceeds its size");
                reached("piece of a file");
            }
            assert!(matches!(reader.next().await, Ok(None)), "a file ends only once");
        }
        Call::Watch => {
            let mut watcher = files.watch("a", Watch::default()).await?;
            for wait in [false, true] {
                let changes = watcher.changes(wait).await?;
                assert!(!wait || !changes.is_empty());
                for change in changes {
                    assert!(change.name.as_os_str() == "." || leads_down(&change.name), "{change:?}");
                    if let Some(info) = &change.info {
                        check(info);
                    }
                    reached("watched change");
                }
            }
        }
    }
    Ok(())
}

fn check(info: &Info) {
    assert!(info.path.is_absolute() && !info.path.as_os_str().as_bytes().ends_with(b"/."), "{info:?}");
    let below = info.path.strip_prefix("/").unwrap();
    assert!(below.as_os_str().is_empty() || leads_down(below), "{info:?}");
    assert!(info.mode <= 0o7777 && info.labels.len() <= MAX_LABELS, "{info:?}");
    assert!(info.modified.duration_since(UNIX_EPOCH).unwrap().as_secs() < END_OF_TIME, "{info:?}");
    reached("described file");
}

fn leads_down(path: &Path) -> bool {
    let mut names = path.as_os_str().as_bytes().split(|byte| *byte == b'/');
    names.all(|name| !matches!(name, b"" | b"." | b"..") && !name.contains(&0))
}

fn answers(call: Call, input: &mut Input) -> Vec<Message> {
    let describe = |input: &mut Input| Message::Info(info(input));
    let end = || vec![Message::End];
    match call {
        Call::Stat | Call::Write => vec![describe(input)],
        Call::List => [input.several(4, describe), end()].concat(),
        Call::Remove => end(),
        Call::Read => [vec![describe(input)], input.several(3, piece), end()].concat(),
        Call::Watch => [end(), input.several(3, change), end(), input.several(3, change), end()].concat(),
    }
}

fn stray(input: &mut Input) -> Message {
    match input.below(7) {
        0 => Message::Refused(Failure { kind: FailureKind::Unsupported, message: input.nasty_text() }),
        1 => Message::Failed(io::Error::other(input.nasty_text()).into()),
        2 => Message::Info(info(input)),
        3 => piece(input),
        4 => change(input),
        5 => Message::Poll { wait: input.any() },
        _ => Message::End,
    }
}

fn piece(input: &mut Input) -> Message {
    Message::Data(input.mostly_below(40) as u32)
}

fn change(input: &mut Input) -> Message {
    let kind = input.pick(&[ChangeKind::Create, ChangeKind::Write, ChangeKind::Remove]);
    Message::Change { name: path("", input), kind, info: input.one_in(2).then(|| info(input)) }
}

fn path(start: &str, input: &mut Input) -> Bytes {
    let name = |input: &mut Input| if input.one_in(16) { input.pick(&BAD_NAMES) } else { input.pick(&NAMES) };
    let start = if input.one_in(24) { input.pick(&["", "/"]) } else { start };
    Bytes::from([start, &Vec::from_iter((0..=input.below(3)).map(|_| name(input))).join("/")].concat())
}

fn info(input: &mut Input) -> Box<wire::Info> {
    let labels = if input.one_in(16) { MAX_LABELS as u64 + input.below(2) } else { input.below(3) };
    Box::new(wire::Info {
        path: path("/", input),
        kind: input.pick(&[Kind::File, Kind::Folder, Kind::Link, Kind::Other]),
        size: input.mostly_below(100),
        mode: input.any(),
        owner: input.nasty_text(),
        group: input.nasty_text(),
        modified: (input.edge() as i64, input.edge() as u32),
        link_target: input.one_in(4).then(|| path("", input)),
        labels: (0..labels).map(|key| (key.to_string(), String::new())).collect(),
    })
}

#[test]
fn seeded() {
    let states = ["refused file", "described file", "piece of a file", "watched change"];
    thawbox_test_support::check_seeds(files, 600, &states);
}
