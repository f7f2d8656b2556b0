//! Talks to thawbox's agent over Firecracker's vsock.

use std::io::{self, Cursor, Read};
use std::os::unix::net;
use std::path::Path;
use std::time::{Instant, SystemTime};

use thawbox_guest_protocol::agent::{self, Bytes, Exec, GuestInit, Location, Op, Reply, Request, Stream};
use thawbox_protocol::message;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_sandbox::{Exit, Size};
use thawbox_vmm_client::spawn_blocking;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::VSOCK;
use super::process::Process;
use crate::report::Sample;
use crate::{Error, workload};

/// The id with which the agent is woken in a start that is timed.
pub const START_INIT: u64 = 1;

type Connection = BufReader<UnixStream>;

/// Times a start that began at `began`, until the first output of `argv`.
pub async fn time_command(process: &Process, argv: &[String], began: Instant) -> Result<Sample, Error> {
    let machine = began.elapsed();
    let total = run(process, argv, START_INIT).await? - began;
    let sample = Sample::time(total, &[("machine", machine), ("guest", total - machine)]);
    Ok(Sample { counters: process.counts(), ..sample })
}

/// Runs a command to its end, and returns when its first output came.
pub async fn run(process: &Process, argv: &[String], init_id: u64) -> Result<Instant, Error> {
    let mut connection = process.explain(request(process, exec(argv), init_id).await)?;
    let mut first = None;
    loop {
        match reply(process, &mut connection).await? {
            Reply::Started { .. } => {}
            Reply::Exited(exit) => match Exit::from(exit).code {
                0 => return Ok(first.unwrap_or_else(Instant::now)),
                code => return Err(Error::Command(argv.join(" "), code)),
            },
            _ => first = first.or(Some(Instant::now())),
        }
    }
}

/// Returns once the built-in server is ready, and leaves it running.
pub async fn start_server(process: &Process, heap: Size, init_id: u64) -> Result<(), Error> {
    let op = exec(&workload::server_command(heap));
    let mut connection = process.explain(request(process, op, init_id).await)?;
    loop {
        match reply(process, &mut connection).await? {
            Reply::Output(Stream::Stdout, _) => return Ok(()),
            Reply::Exited(exit) => return Err(Error::Workload(heap, Exit::from(exit).code)),
            _ => {}
        }
    }
}

pub async fn prepare_snapshot(process: &Process, init_id: u64) -> Result<(), Error> {
    let mut connection = process.explain(request(process, Op::PrepareSnapshot, init_id).await)?;
    reply(process, &mut connection).await.map(drop)
}

pub async fn upload(process: &Process, source: &Path, destination: &str) -> Result<(), Error> {
    let (_, mut stream) = open_transfer(process, Op::Upload(location(destination))).await?;
    let source = source.to_owned();
    let verdict = spawn_blocking(move || {
        thawbox_transfer::send(&source, &mut stream).map_err(io::Error::other)?;
        message::receive(&mut stream)
    });
    check(process.explain(verdict.await)?).map(drop)
}

pub async fn download(process: &Process, source: &str, destination: &Path) -> Result<(), Error> {
    let (buffered, stream) = open_transfer(process, Op::Download(location(source))).await?;
    let mut reader = io::BufReader::new(Cursor::new(buffered).chain(stream));
    let source = Path::new(source).to_owned();
    let destination = destination.to_owned();
    let received = spawn_blocking(move || thawbox_transfer::receive_from(&mut reader, &source, &destination));
    process.explain(received.await.map(drop).map_err(io::Error::other))
}

/// Once the agent has agreed, returns what has been read of the rest, and a connection for a thread.
async fn open_transfer(process: &Process, op: Op) -> Result<(Vec<u8>, net::UnixStream), Error> {
    let mut connection = process.explain(request(process, op, START_INIT).await)?;
    reply(process, &mut connection).await?;
    let buffered = connection.buffer().to_vec();
    let blocking = |stream: net::UnixStream| stream.set_nonblocking(false).map(|()| (buffered, stream));
    process.explain(connection.into_inner().into_std().and_then(blocking))
}

fn exec(argv: &[String]) -> Op {
    let argv = argv.iter().map(|argument| Bytes::from(argument.as_str())).collect();
    Op::Exec(Exec { argv, ..Exec::default() })
}

fn location(path: &str) -> Location {
    Location { path: Bytes::from(path), user: None }
}

/// Connects to the agent, and wakes it as a supervisor would.
async fn request(process: &Process, op: Op, init_id: u64) -> io::Result<Connection> {
    let mut stream = BufReader::new(UnixStream::connect(process.dir.socket(VSOCK)).await?);
    stream.write_all(format!("CONNECT {}\n", agent::PORT).as_bytes()).await?;
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let init = GuestInit {
        id: init_id,
        time,
        entropy: [0; 32],
        hostname: format!("peer{init_id}"),
        ..GuestInit::default()
    };
    send(&mut stream, &Request { version: agent::VERSION, init: Some(init), op }).await?;
    stream.read_line(&mut String::new()).await?;
    Ok(stream)
}

async fn reply(process: &Process, connection: &mut Connection) -> Result<Reply, Error> {
    check(process.explain(receive(connection).await)?)
}

fn check(reply: Reply) -> Result<Reply, Error> {
    match reply {
        Reply::Failed(failure) => Err(thawbox_sandbox::Error::from(failure).into()),
        reply => Ok(reply),
    }
}
