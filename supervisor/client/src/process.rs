//! A command that this client is attached to.

use std::io;
use std::time::Duration;

use thawbox_api::error::protocol_error;
use thawbox_api::{Command, Error, Exit};
use thawbox_guest_protocol::agent::{AttachMode, Bytes, Exec, Input, Op, Reply, Scope, Stream, TerminalSize};
use thawbox_protocol::message::CHUNK;
use thawbox_protocol::message::asynchronous::send;
use tokio::io::BufReader;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::{Instant, timeout_at};

use crate::Agent;

/// How long in all the guest is waited for after a command's timeout, which it should have enforced itself.
const GRACE: Duration = Duration::from_secs(30);
/// The most output that [`Process::output`] holds.
const MAX_COLLECTED: usize = 64 << 20;

/// A command whose output is being read. Dropping it leaves the command running.
pub struct Process {
    controls: Controls,
    on_terminal: bool,
    reader: BufReader<OwnedReadHalf>,
    stdin: Option<Stdin>,
    deadline: ClientDeadline,
    exit: Option<Exit>,
}

/// Something that a command did.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// It wrote these bytes.
    Output(Stream, Vec<u8>),
    /// It wrote this many bytes that are lost, because nobody was attached.
    Dropped(Stream, u64),
    /// It has ended, and all of its output has been read.
    Exited(Exit),
}

/// All that a command wrote, and how it ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
    /// How it ended.
    pub exit: Exit,
}

/// Signals a command, and resizes its terminal.
#[derive(Clone)]
pub struct Controls {
    pub(crate) agent: Agent,
    pub(crate) pid: u32,
}

/// Feeds a command. Dropping it leaves the command's stdin open.
pub struct Stdin(Option<OwnedWriteHalf>);

/// Ends the wait for a guest that ignores a timeout. The time that a slow reader takes does not count.
struct ClientDeadline {
    /// When the command's timeout ends.
    timeout: Option<Instant>,
    grace: Duration,
}

impl Agent {
    /// Starts a command.
    pub async fn exec(&self, command: &Command, mode: AttachMode) -> Result<Process, Error> {
        let exec: &Exec = command.as_ref();
        Process::open(self.clone(), thawbox_api::start_request(command, mode), exec.timeout).await
    }
}

impl Process {
    /// `op` starts a command, or attaches to one.
    pub(crate) async fn open(agent: Agent, op: Op, limit: Option<Duration>) -> Result<Self, Error> {
        let (reader, writer) = agent.request(op).await?.into_split();
        let mut reader = BufReader::new(reader);
        let stdin = Some(Stdin(Some(writer)));
        let timeout = limit.and_then(|limit| Instant::now().checked_add(limit));
        let mut deadline = ClientDeadline { timeout, grace: GRACE };
        let Reply::Started { pid, terminal } = deadline.limit(agent.reply(&mut reader)).await? else {
            return Err(protocol_error("guest"));
        };
        let controls = Controls { agent, pid };
        Ok(Self { controls, on_terminal: terminal, reader, stdin, deadline, exit: None })
    }

    /// The command's id.
    pub fn pid(&self) -> u32 {
        self.controls.pid
    }

    /// Whether the command runs on a terminal.
    pub fn is_on_terminal(&self) -> bool {
        self.on_terminal
    }

    /// A handle that can be used while output is being read.
    pub fn controls(&self) -> Controls {
        self.controls.clone()
    }

    /// Takes the way to the command's stdin, the first time that it is called.
    pub fn take_stdin(&mut self) -> Option<Stdin> {
        self.stdin.take()
    }

    /// Waits for the next event. Until it is called, the command is held back. It is not cancel-safe.
    pub async fn next(&mut self) -> Result<Event, Error> {
        if let Some(exit) = self.exit {
            return Ok(Event::Exited(exit));
        }
        match self.deadline.limit(self.controls.agent.reply(&mut self.reader)).await? {
            Reply::Output(stream, bytes) => Ok(Event::Output(stream, bytes.into_vec())),
            Reply::Dropped(stream, count) => Ok(Event::Dropped(stream, count)),
            Reply::Exited(exit) => Ok(Event::Exited(*self.exit.insert(exit.into()))),
            _ => Err(protocol_error("guest")),
        }
    }

    /// Waits for the command's end, and collects its output. More than 64 MiB of that is an error.
    pub async fn output(mut self) -> Result<Output, Error> {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        while stdout.len() + stderr.len() <= MAX_COLLECTED {
            match self.next().await? {
                Event::Output(Stream::Stdout, bytes) => stdout.extend(bytes),
                Event::Output(Stream::Stderr, bytes) => stderr.extend(bytes),
                Event::Dropped(..) => {}
                Event::Exited(exit) => return Ok(Output { stdout, stderr, exit }),
            }
        }
        Err(Error::Guest("the command wrote more than 64 MiB, which is too much to collect".into()))
    }
}

impl ClientDeadline {
    async fn limit<T>(&mut self, wait: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let counted_from = self.timeout.map(|timeout| timeout.max(Instant::now()));
        let Some((from, until)) = counted_from.and_then(|from| Some((from, from.checked_add(self.grace)?)))
        else {
            return wait.await;
        };
        let result = timeout_at(until, wait).await;
        self.grace = self.grace.checked_sub(from.elapsed()).ok_or(Error::Overdue)?;
        result.map_err(|_| Error::Overdue)?
    }
}

impl Controls {
    /// Sends a signal. SIGKILL reaches all of the command's descendants, whatever the scope.
    pub async fn signal(&self, signal: u8, scope: Scope) -> Result<(), Error> {
        self.agent.ask(Op::Signal { pid: self.pid, signal, scope }).await.map(drop)
    }

    /// Resizes the command's terminal.
    pub async fn resize(&self, size: TerminalSize) -> Result<(), Error> {
        self.agent.ask(Op::Resize { pid: self.pid, size }).await.map(drop)
    }
}

impl Stdin {
    /// Writes all of `bytes`. It waits while the command is not reading, and fails once the connection is gone.
    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        for chunk in bytes.chunks(CHUNK) {
            self.send(Input::Stdin(Bytes::from(chunk))).await?;
        }
        Ok(())
    }

    /// Ends the command's input.
    pub async fn close(mut self) -> io::Result<()> {
        self.send(Input::CloseStdin).await
    }

    async fn send(&mut self, input: Input) -> io::Result<()> {
        send(self.0.as_mut().ok_or(io::ErrorKind::NotConnected)?, &input).await
    }
}

impl Drop for Stdin {
    fn drop(&mut self) {
        // A shutdown of this half would count as hanging up, and end the output too.
        if let Some(writer) = self.0.take() {
            writer.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_guest_is_given_up_on_but_a_slow_reader_is_not() {
        let mut deadline = ClientDeadline { timeout: Some(Instant::now() + GRACE), grace: GRACE };
        sleep(100 * GRACE).await;
        let trickle = async {
            sleep(GRACE / 3).await;
            Ok(())
        };
        deadline.limit(trickle).await.unwrap();
        let began = Instant::now();
        assert!(matches!(deadline.limit(pending::<Result<(), _>>()).await, Err(Error::Overdue)));
        assert_eq!(began.elapsed(), GRACE * 2 / 3);
    }
}
