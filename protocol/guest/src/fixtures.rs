//! The bytes that the agents in saved snapshots send and expect. Lines may be added here, but none may change.

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::agent::{self, Bytes, Failure, FailureKind, Location};
use crate::{files, network, s3};
use thawbox_protocol::{message, virtiofs};

const TIME: Duration = Duration::new(5, 6);

#[track_caller]
fn pin<T: Debug + Serialize + DeserializeOwned>(value: T, body: &[u8]) {
    let wire = [&(body.len() as u32).to_le_bytes(), body].concat();
    assert_eq!(message::encode(&value).unwrap(), wire);
    assert_eq!(format!("{:?}", message::receive::<T>(&mut &wire[..]).unwrap()), format!("{value:?}"));
}

/// Pins variants without fields, in their order.
#[track_caller]
fn pin_order<T: Debug + Serialize + DeserializeOwned>(variants: impl IntoIterator<Item = T>) {
    for (variant, index) in variants.into_iter().zip(0..) {
        pin(variant, &[index]);
    }
}

fn bytes(text: &str) -> Bytes {
    Bytes::from(text)
}

fn location() -> Location {
    Location { path: bytes("p"), user: Some("u".into()) }
}

fn failure() -> Failure {
    Failure { kind: FailureKind::DiskFull, message: "m".into() }
}

#[test]
fn ports_and_names() {
    assert_eq!([agent::PORT, agent::READY_PORT, s3::PORT, network::PORT], [1024, 1025, 1026, 1027]);
    assert_eq!(
        [virtiofs::TAG, virtiofs::WAITING, virtiofs::INTERRUPT_PREFIX],
        ["shares", "waiting", "interrupt-"]
    );
}

#[test]
fn requests_to_the_agent() {
    use agent::{AttachMode, Exec, GuestInit, Mount, MountMode, Op, Request, S3Mount, Scope, TerminalSize};

    let mode = MountMode::CopyOnWrite;
    let init = GuestInit {
        id: 300,
        time: TIME,
        entropy: [7; 32],
        hostname: "h".into(),
        sudo: true,
        mounts: vec![Mount { volume: "s".into(), file: Some(bytes("f")), target: bytes("t"), mode }],
        owner: Some("o".into()),
        s3_mounts: vec![S3Mount { name: "n".into(), target: bytes("t"), writable: true }],
    };
    let rest = b"\x01h\x01\x01\x01s\x01\x01f\x01t\x02\x01\x01o\x01\x01n\x01t\x01\x00";
    pin(
        Request { version: agent::VERSION, init: Some(init), op: Op::Ping },
        &[&b"\x01\x01\xac\x02\x05\x06"[..], &[7; 32], rest].concat(),
    );

    let size = TerminalSize { rows: 24, columns: 80 };
    let exec = Exec {
        argv: vec![bytes("a")],
        env: vec![(bytes("k"), bytes("v"))],
        dir: Some(bytes("d")),
        user: Some("u".into()),
        stdin: true,
        terminal: Some(size),
        timeout: Some(TIME),
        attach: AttachMode::Owned,
    };
    pin(Op::Exec(exec), b"\x01\x01\x01a\x01\x01k\x01v\x01\x01d\x01\x01u\x01\x01\x18\x50\x01\x05\x06\x02");
    pin(Op::Attach { pid: 7, stdout: 8, stderr: 9 }, &[2, 7, 8, 9]);
    pin(Op::List, &[3]);
    pin(Op::Signal { pid: 7, signal: 200, scope: Scope::Tree }, &[4, 7, 200, 1]);
    pin(Op::Resize { pid: 7, size }, &[5, 7, 24, 80]);
    pin(Op::Upload(location()), b"\x06\x01p\x01\x01u");
    pin(Op::Download(location()), b"\x07\x01p\x01\x01u");
    pin(Op::Freeze, &[8]);
    pin(Op::Thaw, &[9]);
    pin(Op::PrepareSnapshot, &[10]);
    pin(Op::Splice { program: bytes("p") }, b"\x0b\x01p");
    pin(Op::Changes("s".into()), b"\x0c\x01s");
    pin(Op::Flush, &[13]);
    pin(Op::Connect(443), &[14, 0xbb, 3]);
    pin(Op::InstallCa("c".into()), b"\x0f\x01c");
    pin(Op::Observe { pid: 7, offsets: [8, 9], limit: 10 }, &[16, 7, 8, 9, 10]);
    let request = files::Request { location: location(), privileged: true, action: files::Action::Stat };
    pin(Op::File(request), b"\x11\x01p\x01\x01u\x01\x00");
    pin(Op::ConnectFramed(443), &[18, 0xbb, 3]);
    pin(Op::CheckWrites(7), &[19, 7]);
    pin(Op::Sync, &[20]);
    pin(Op::ReadClock, &[21]);
    pin(Op::AdjustClock(-2), &[22, 3]);
    pin(Op::ExecEntrypoint(Exec::default()), &[23, 0, 0, 0, 0, 0, 0, 0, 0]);
    pin(Op::Replay(7), &[24, 7]);
    pin(agent::Input::Stdin(bytes("i")), b"\x00\x01i");
    pin(agent::Input::CloseStdin, &[1]);
    pin_order([AttachMode::Attached, AttachMode::Detached, AttachMode::Owned]);
    pin_order([Scope::Group, Scope::Tree]);
    pin_order([MountMode::Writable, MountMode::ReadOnly, MountMode::CopyOnWrite]);
}

#[test]
fn replies_of_the_agent() {
    use FailureKind::{DiskFull, NoSuchProcess, NotExecutable, Other, ProgramNotFound, Unsupported};
    use agent::{Change, Exit, ProcessInfo, Reply, Status, Stream};

    let exit = Exit { status: Status::Signal(9), timed_out: false, oom_kills: 2 };
    let ended = Some((exit, Duration::from_secs(3)));
    let process = ProcessInfo { pid: 7, argv: vec![bytes("a")], user: "u".into(), age: TIME, ended };
    pin(Reply::Failed(failure()), b"\x00\x04\x01m");
    pin(Reply::Done, &[1]);
    pin(Reply::Started { pid: 7, terminal: true }, &[2, 7, 1]);
    pin(Reply::Output(Stream::Stdout, bytes("o")), b"\x03\x00\x01o");
    pin(Reply::Dropped(Stream::Stderr, 8), &[4, 1, 8]);
    pin(Reply::Exited(exit), &[5, 1, 9, 0, 2]);
    pin(Reply::Time(TIME), &[7, 5, 6]);
    pin(Reply::Processes(vec![process]), b"\x06\x01\x07\x01\x01a\x01u\x05\x06\x01\x01\x09\x00\x02\x03\x00");
    pin(Status::Code(200), &[0, 200]);
    pin_order([Other, ProgramNotFound, NotExecutable, NoSuchProcess, DiskFull, Unsupported]);

    pin(Change::Cleared(bytes("p")), b"\x00\x01p");
    pin(Change::File { path: bytes("p"), executable: true, size: 8 }, b"\x01\x01p\x01\x08");
    pin(Change::Link { path: bytes("p"), target: bytes("t") }, b"\x02\x01p\x01t");
    pin(Change::Failed("m".into()), b"\x03\x01m");
    pin(Change::End, &[4]);
}

#[test]
fn operations_on_files() {
    use files::{Action, ChangeKind, Fault, Info, Kind, Message, Watch};

    let labels = vec![("k".to_owned(), "v".to_owned())];
    pin(Action::List(2), &[1, 2]);
    pin(Action::CreateDir, &[2]);
    pin(Action::Rename(bytes("t")), b"\x03\x01t");
    pin(Action::Remove, &[4]);
    pin(Action::Read, &[5]);
    pin(Action::Write(labels.clone()), b"\x06\x01\x01k\x01v");
    pin(Action::Watch(Watch { recursive: true, ..Watch::default() }), &[7, 1, 0, 0]);
    pin(Action::Watch(Watch { with_info: true, ..Watch::default() }), &[7, 0, 1, 0]);

    let info = Info {
        path: bytes("p"),
        kind: Kind::Folder,
        size: 8,
        mode: 0o755,
        owner: "o".into(),
        group: "g".into(),
        modified: (-2, 6),
        link_target: Some(bytes("t")),
        labels,
    };
    pin(Message::Refused(failure()), b"\x00\x04\x01m");
    pin(Message::Info(info.into()), b"\x02\x01p\x01\x08\xed\x03\x01o\x01g\x03\x06\x01\x01t\x01\x01k\x01v");
    pin(Message::Data(8), &[3, 8]);
    pin(Message::End, &[4]);
    pin(Message::Poll { wait: true }, &[5, 1]);
    pin(Message::Change { name: bytes("n"), kind: ChangeKind::Write, info: None }, b"\x06\x01n\x01\x00");
    pin_order([Kind::File, Kind::Folder, Kind::Link, Kind::Other]);
    pin_order([
        ChangeKind::Create,
        ChangeKind::Write,
        ChangeKind::Remove,
        ChangeKind::Rename,
        ChangeKind::Chmod,
    ]);
    for (kind, index) in [(ErrorKind::NotFound, 1), (ErrorKind::StorageFull, 9), (ErrorKind::OutOfMemory, 18)]
    {
        pin(Message::Failed(Fault::from(io::Error::new(kind, "m"))), &[1, index, 1, b'm']);
    }
}

#[test]
fn operations_on_objects() {
    use s3::{Attributes, Entry, Op, Reply, Request};

    let attributes = Attributes { executable: true, link: false, modified: Some(TIME) };
    pin(Request { mount: "m".into(), path: "p".into(), op: Op::Find }, b"\x01m\x01p\x00");
    pin(Op::Refresh, &[1]);
    pin(Op::List { after: "a".into() }, b"\x02\x01a");
    pin(Op::Read { version: "v".into(), offset: 8, length: 9 }, b"\x03\x01v\x08\x09");
    pin(Op::Write { base: Some("v".into()), size: 8, attributes }, b"\x04\x01\x01v\x08\x01\x00\x01\x05\x06");
    pin(Op::Describe { version: "v".into(), attributes }, b"\x05\x01v\x01\x00\x01\x05\x06");
    pin(Op::MakeFolder, &[6]);
    pin(Op::Remove, &[7]);
    pin(Op::RemoveFolder, &[8]);
    pin(Op::Rename("t".into()), b"\x09\x01t");

    let file = Entry::File { version: "v".into(), size: 8, stored: Duration::from_secs(3), attributes };
    let entries = vec![("n".into(), Entry::Folder)];
    pin(Reply::Failed { errno: 2, reason: Some("r".into()) }, b"\x00\x04\x01\x01r");
    pin(Reply::Done, &[1]);
    pin(Reply::Found(file, TIME), b"\x02\x01\x01v\x08\x03\x00\x01\x00\x01\x05\x06\x05\x06");
    pin(
        Reply::Page { entries, next: Some("a".into()), validity: TIME },
        b"\x03\x01\x01n\x00\x01\x01a\x05\x06",
    );
    pin(Reply::Stored("v".into()), b"\x04\x01v");
    pin(Reply::Renamed(vec![("o".into(), "n".into())]), b"\x05\x01\x01o\x01n");
}

#[test]
fn connections_to_the_network() {
    pin(network::Request::Lookup("h".into()), b"\x00\x01h");
    pin(network::Request::Connect("h".into(), 443), b"\x01\x01h\xbb\x03");
    pin(network::Request::ConnectFramed("h".into(), 443), b"\x02\x01h\xbb\x03");
    pin_order([network::Reply::Granted, network::Reply::Refused]);
}
