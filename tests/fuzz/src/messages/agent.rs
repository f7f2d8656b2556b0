//! An agent's replies, as the public API gets them. A supervisor passes them on unchanged.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use thawbox_guest_protocol::agent::{Exit, Failure, FailureKind, ProcessInfo, Reply, Status, Stream};
use thawbox_protocol::message::asynchronous::{receive_body, send};
use thawbox_sandbox::{Command, Error, Event, Host, Reason, Sandbox};
use thawbox_test_support::{Input, assert_printable, confined, reached};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;

const ID: &str = "0123456789ab";
/// The control socket's answers `Status` and `Done`.
const STATUS: (u8, u32, Option<Duration>) = (2, 1, None);
const DONE: u8 = 1;

/// Makes one call to a sandbox whose supervisor is a stand-in, and whose agent says anything.
pub fn agent(data: &[u8]) {
    let mut input = Input::new(data);
    let call = input.below(4);
    let first = match call {
        _ if input.one_in(4) => reply(&mut input),
        0 => Reply::Processes(input.several(3, process)),
        _ => Reply::Started { pid: input.any(), terminal: input.any() },
    };
    let replies = [vec![first], input.several(8, reply)].concat();
    let stream = Vec::from_iter(replies.iter().map(|reply| input.message(reply))).concat();
    converse(&stream, "refused reply", async |sandbox| make_call(sandbox, call, stream.len()).await);
}

/// Has `call` ask a sandbox whose agent answers with `stream`. If it fails, it has reached the state `refused`.
pub(super) fn converse(
    stream: &[u8],
    refused: &'static str,
    call: impl AsyncFnOnce(&Sandbox) -> Result<(), Error> + Send,
) {
    let folder = format!("home/sandboxes/{ID}/");
    confined(&[&folder], |scratch| {
        let lock = File::open(scratch.path(&folder)).unwrap();
        lock.lock().unwrap();
        super::block_on(async {
            let listener = UnixListener::bind(format!("/proc/self/fd/{}/control", lock.as_raw_fd())).unwrap();
            let host = Host::with_programs_in(&scratch.path("home"))
                .unwrap()
                .with_home(&scratch.path("home"))
                .unwrap();
            let client = async { call(&host.open(ID).await.unwrap()).await };
            if let (Err(error), ()) = tokio::join!(client, stand_in(listener, stream)) {
                assert_printable(&error);
                reached(refused);
            }
        });
    });
}

/// Greets a client, answers its call with `stream`, and ends.
async fn stand_in(listener: UnixListener, stream: &[u8]) {
    let (mut watch, _) = listener.accept().await.unwrap();
    receive_body(&mut watch).await.unwrap();
    send(&mut watch, &STATUS).await.unwrap();
    let (mut call, _) = listener.accept().await.unwrap();
    receive_body(&mut call).await.unwrap();
    send(&mut call, &DONE).await.unwrap();
    // The client may leave at the first fault, and may itself be sending.
    let (mut from, mut to) = call.into_split();
    let _ = to.write_all(stream).await;
    drop((to, watch));
    let _ = tokio::io::copy(&mut from, &mut tokio::io::sink()).await;
}

async fn make_call(sandbox: &Sandbox, call: u64, sent: usize) -> Result<(), Error> {
    let command = Command::new(["true"]).timeout(Duration::from_secs(600));
    match call {
        0 => {
            for exit in sandbox.processes().await?.iter().filter_map(|process| process.exit) {
                check_exit(exit);
            }
            reached("listed processes");
        }
        1 => {
            let output = sandbox.exec(&command).await?.output().await?;
            assert!(output.stdout.len() + output.stderr.len() < sent);
            check_exit(output.exit);
        }
        2 => sandbox.flush().await?,
        _ => {
            let mut process = sandbox.attach(1).await?;
            let exit = loop {
                if let Event::Exited(exit) = process.next().await? {
                    break exit;
                }
            };
            let again = process.next().await;
            assert!(matches!(again, Ok(Event::Exited(same)) if same == exit), "a command ends only once");
            reached("ended command");
        }
    }
    Ok(())
}

/// Only a command that has exited by itself can count as a success.
fn check_exit(exit: thawbox_sandbox::Exit) {
    assert!(exit.code != 0 || exit.reason == Reason::Exited, "{exit:?}");
    assert!(exit.code == 124 || exit.reason != Reason::Timeout, "{exit:?}");
}

pub(super) fn reply(input: &mut Input) -> Reply {
    let stream = input.pick(&[Stream::Stdout, Stream::Stderr]);
    match input.below(16) {
        0..6 => Reply::Output(stream, input.bytes(16).into()),
        6 | 7 => Reply::Dropped(stream, input.edge()),
        8..11 => Reply::Exited(exit(input)),
        11 => Reply::Done,
        12 => Reply::Started { pid: input.any(), terminal: input.any() },
        13 => Reply::Processes(input.several(2, process)),
        _ => {
            let kind =
                input.pick(&[FailureKind::Other, FailureKind::ProgramNotFound, FailureKind::NotExecutable]);
            Reply::Failed(Failure { kind, message: input.nasty_text() })
        }
    }
}

fn exit(input: &mut Input) -> Exit {
    let number = input.edge() as u8;
    let status = input.pick(&[Status::Code(number), Status::Signal(number)]);
    Exit { status, timed_out: input.one_in(4), oom_kills: input.mostly(0) as u32 }
}

fn process(input: &mut Input) -> ProcessInfo {
    let time = |input: &mut Input| Duration::new(input.edge(), 999_999_999);
    ProcessInfo {
        pid: input.any(),
        argv: input.several(2, |input| input.bytes(4).into()),
        user: input.nasty_text(),
        age: time(input),
        ended: input.one_in(2).then(|| (exit(input), time(input))),
    }
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(agent, 400, &["refused reply", "listed processes", "ended command"]);
}
