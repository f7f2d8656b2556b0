//! The process that owns QEMU.

mod clock;
mod grants;
mod listen_socket;
mod log;

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use grants::Grants;
use listen_socket::ListenSocket;
use log::Log;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use thawbox_relay::{ClientQueue, Relay, Side};
use thawbox_store::{Cache, IoContext};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::Error;
use crate::broker_dir::BrokerDir;
use crate::jail::Jail;
use crate::qemu::{HostKind, Link, QemuSpec};
use crate::start::{READY, SOCKET_VARIABLE};

const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long QEMU gets to say why it has closed the link, and exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs the emulated host until it is idle or asked to stop. It is the whole job of a process that
/// [`crate::Emulator::connect`] starts, and must be polled by a thread that lasts as long as that process.
pub async fn run_broker(cache: Cache) -> Result<(), Error> {
    let expected = env::var_os(SOCKET_VARIABLE).ok_or(Error::NoCaller)?;
    let result = async {
        let broker_dir = BrokerDir::of(&cache)?;
        let spec = QemuSpec::find(&cache)?;
        let is_expected = |kind: &HostKind| broker_dir.socket(&spec.identity(*kind)) == expected;
        let kind = [HostKind::Confined, HostKind::Unconfined]
            .into_iter()
            .find(is_expected)
            .ok_or(Error::OtherBuild)?;
        let result = run(&cache, &broker_dir, &spec, kind).await;
        broker_dir.remove_if_empty();
        result
    };
    result.await.inspect_err(|error| tell_caller(&error.to_string()))
}

async fn run(cache: &Cache, broker_dir: &BrokerDir, spec: &QemuSpec, kind: HostKind) -> Result<(), Error> {
    // Each connection takes a descriptor here, and each open file one in QEMU.
    let most = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }

    let mut terminate = signal(SignalKind::terminate()).map_err(Error::system("handle SIGTERM"))?;
    let stop_socket = ListenSocket::open(broker_dir.stop_socket())?;
    let mut log = Log::create(broker_dir.log())?;
    let (jail, grants) = match kind {
        HostKind::Confined => {
            let (jail, exports) = Jail::build(&spec.program()?).map_err(Error::Jail)?;
            (Some(jail), Some(Grants::start(exports).map_err(Error::system("mount the system's programs"))?))
        }
        HostKind::Unconfined => (None, None),
    };
    let (mut qemu, link) = spec.launch(cache, log.file(), jail)?;
    let (client_queue, mut relay_ended) = start_relay(link)?;

    let serve = async {
        match timeout(BOOT_TIMEOUT, clock::set(&client_queue)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => return Err(log.failure(format!("did not start: {error}"))),
            Err(_) => return Err(log.failure(format!("did not start within {BOOT_TIMEOUT:?}"))),
        }
        let socket = ListenSocket::open(broker_dir.socket(&spec.identity(kind)))?;
        tell_caller(READY);
        release_caller(log.file())?;
        tokio::select! {
            result = socket.serve_until_idle(&client_queue, grants, IDLE_TIMEOUT) => result,
            never = clock::set_periodically(&client_queue) => match never {},
        }
    };
    // Connections are kept until this returns, so whoever sees theirs end finds the socket closed already.
    let (result, _relay, _requester) = tokio::select! {
        result = serve => (Some(result), None, None),
        relay = &mut relay_ended => (None, Some(relay), None),
        requester = stop_request(&stop_socket) => (Some(Ok(())), None, Some(requester)),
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
    if let Err(error) = qemu.kill().await {
        tracing::warn!(%error, "cannot kill QEMU");
    }
    drop((stop_socket, log));
    result
}

/// The receiver gets the relay, with its connections still open, when the link ends.
fn start_relay(Link { stream, disk }: Link) -> Result<(Arc<ClientQueue>, oneshot::Receiver<Relay>), Error> {
    let mut relay =
        Relay::new(Side::Parent, stream.into(), disk).map_err(Error::system("set up the relay"))?;
    let client_queue = relay.client_queue();
    let (finish, finished) = oneshot::channel();
    let work = move || {
        if let Err(error) = relay.run(drop) {
            // Not a diagnostic: the error that the caller gets quotes this log.
            let _ = writeln!(io::stderr(), "the link to the emulated host failed: {error}");
        }
        // Nobody receives it if the broker is stopping.
        let _ = finish.send(relay);
    };
    thread::Builder::new().spawn(work).map_err(Error::system("start a thread"))?;
    Ok((client_queue, finished))
}

/// Returns the connection that asked. Those that only check that the broker is alive send nothing.
async fn stop_request(socket: &ListenSocket) -> UnixStream {
    loop {
        if let Ok(mut requester) = socket.accept().await
            && requester.read_u8().await.is_ok()
        {
            return requester;
        }
    }
}

async fn how_it_ended(qemu: &mut Child) -> String {
    match timeout(EXIT_TIMEOUT, qemu.wait()).await {
        Ok(Ok(status)) if status.success() => "its kernel halted".into(),
        Ok(Ok(status)) => format!("QEMU ended with {status}"),
        Ok(Err(_)) | Err(_) => "its link broke".into(),
    }
}

/// The caller may have died, which is no reason to stop: others may be waiting.
fn tell_caller(text: &str) {
    if let Err(error) = io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        tracing::debug!(%error, "cannot reach the process that started the broker");
    }
}

fn release_caller(log: &File) -> Result<(), Error> {
    let null = File::options().read(true).write(true).open("/dev/null").io_context("open", "/dev/null")?;
    let released = dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(log));
    released.map_err(Error::system("detach the broker"))
}
