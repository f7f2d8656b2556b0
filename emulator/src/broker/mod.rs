//! The process that owns QEMU.

mod clock;
mod door;
mod log;

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use door::Door;
use log::Log;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use thawbox_relay::{Entrance, Relay, Side};
use thawbox_store::{Cache, IoContext};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::Error;
use crate::qemu::Machine;
use crate::rendezvous::Rendezvous;
use crate::start::{READY, SOCKET_VARIABLE};

const BOOT_LIMIT: Duration = Duration::from_secs(180);
const IDLE_LIMIT: Duration = Duration::from_secs(300);
/// How long QEMU gets to say why it has closed the link, and exit.
const EXIT_LIMIT: Duration = Duration::from_secs(5);

/// Runs the emulated host until it is idle or asked to stop. It is the whole job of a process that
/// [`crate::Emulator::connect`] starts, and must be polled by a thread that lasts as long as that process.
pub async fn run_broker(cache: Cache) -> Result<(), Error> {
    let expected = env::var_os(SOCKET_VARIABLE).ok_or(Error::NoCaller)?;
    let result = async {
        let (rendezvous, machine) = (Rendezvous::of(&cache)?, Machine::find(&cache)?);
        if rendezvous.socket(&machine.identity()) != expected {
            return Err(Error::OtherBuild);
        }
        let result = run(&cache, &rendezvous, &machine).await;
        rendezvous.tidy();
        result
    };
    result.await.inspect_err(|error| tell_caller(&error.to_string()))
}

async fn run(cache: &Cache, rendezvous: &Rendezvous, machine: &Machine) -> Result<(), Error> {
    // Each connection takes a descriptor here, and each open file one in QEMU.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let mut terminate = signal(SignalKind::terminate()).map_err(Error::system("handle SIGTERM"))?;
    let stop_door = Door::open(rendezvous.stop_socket())?;
    let mut log = Log::create(rendezvous.log())?;
    let (mut qemu, stream) = machine.launch(cache, log.file())?;
    let (entrance, mut link_ended) = start_relay(stream)?;

    let life = async {
        match timeout(BOOT_LIMIT, clock::set(&entrance)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => return Err(log.failure(format!("did not start: {error}"))),
            Err(_) => return Err(log.failure(format!("did not start within {BOOT_LIMIT:?}"))),
        }
        let door = Door::open(rendezvous.socket(&machine.identity()))?;
        tell_caller(READY);
        release_caller(log.file())?;
        tokio::select! {
            result = door.admit_until_idle(&entrance, IDLE_LIMIT) => result,
            never = clock::keep_set(&entrance) => match never {},
        }
    };
    // Connections are kept until this returns, so whoever sees theirs end finds the door closed already.
    let (result, _relay, _asker) = tokio::select! {
        result = life => (Some(result), None, None),
        relay = &mut link_ended => (None, Some(relay), None),
        asker = stop_request(&stop_door) => (Some(Ok(())), None, Some(asker)),
        _ = terminate.recv() => (Some(Ok(())), None, None),
    };
    let result = match result {
        Some(result) => result,
        None => {
            log.keep();
            let how = how_it_ended(&mut qemu).await;
            Err(log.failure(format!("stopped unexpectedly ({how})")))
        }
    };
    let _ = qemu.kill().await;
    drop((stop_door, log));
    result
}

/// The receiver gets the relay, with its connections still open, when the link ends.
fn start_relay(
    stream: std::os::unix::net::UnixStream,
) -> Result<(Arc<Entrance>, oneshot::Receiver<Relay>), Error> {
    let mut relay = Relay::new(Side::Parent, stream.into()).map_err(Error::system("set up the relay"))?;
    let entrance = relay.entrance();
    let (finish, finished) = oneshot::channel();
    let work = move || {
        if let Err(error) = relay.run(drop) {
            let _ = writeln!(io::stderr(), "the link to the emulated host failed: {error}");
        }
        let _ = finish.send(relay);
    };
    thread::Builder::new().spawn(work).map_err(Error::system("start a thread"))?;
    Ok((entrance, finished))
}

/// Returns the connection that asked. Those that only check for life close without a word.
async fn stop_request(door: &Door) -> UnixStream {
    loop {
        if let Ok(mut asker) = door.accept().await
            && asker.read_u8().await.is_ok()
        {
            return asker;
        }
    }
}

async fn how_it_ended(qemu: &mut Child) -> String {
    match timeout(EXIT_LIMIT, qemu.wait()).await {
        Ok(Ok(status)) if status.success() => "its kernel halted".into(),
        Ok(Ok(status)) => format!("QEMU ended with {status}"),
        Ok(Err(_)) | Err(_) => "its link broke".into(),
    }
}

/// The caller may have died, which is no reason to stop: others may be waiting.
fn tell_caller(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush());
}

fn release_caller(log: &File) -> Result<(), Error> {
    let null = File::options().read(true).write(true).open("/dev/null").doing("open", "/dev/null")?;
    let released = dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(log));
    released.map_err(Error::system("detach the broker"))
}
