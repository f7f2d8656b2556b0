//! A microVM that runs the steps of a build.

use std::io::{self, Write};

use thawbox_api::{Cause, Command, Config, Error, Exit, Reason};
use thawbox_client::{Client, Event, LocalSandbox, Process};
use thawbox_guest_protocol::agent::{BUILD_TOOL, Stream};
use thawbox_protocol::message::CHUNK;
use thawbox_protocol::text::printable;
use thawbox_state::SnapshotRecord;
use thawbox_supervisor::{Node, StartOptions};
use thawbox_vmm_client::spawn_blocking;
use tokio::sync::mpsc;

use crate::invalid;

/// How many pieces of a stream can wait for the guest.
const QUEUE: usize = 4;
const MAX_COMPLAINT: usize = 4096;

/// Dropping it ends the VM.
pub struct Machine {
    pub client: Client,
    _owner: LocalSandbox,
}

/// Gets the pieces of a stream for the guest.
pub type Sender = mpsc::Sender<Vec<u8>>;

struct Writer(Sender);

impl Machine {
    /// Boots `disk` with these settings.
    pub async fn boot(
        node: &Node,
        config: &Config,
        disk: &SnapshotRecord,
        becomes_template: bool,
    ) -> Result<Self, Error> {
        let mut record = disk.clone();
        record.meta.config = config.clone();
        record.meta.config.env = disk.meta.config.env.clone().into_iter().chain(config.env.clone()).collect();
        let options = StartOptions { becomes_template, ..StartOptions::default() };
        let (client, owner) = LocalSandbox::from_record(node, record, options).await?;
        let machine = Self { client, _owner: owner };
        machine.tool(&["uncover-run"]).await.map(|()| machine)
    }

    pub async fn stop(self) -> Result<(), Error> {
        self.client.remove_running(Cause::Requested).await
    }

    /// Runs the agent's tool.
    pub async fn tool(&self, arguments: &[&str]) -> Result<(), Error> {
        self.read_from_tool(arguments, mpsc::channel(1).0).await
    }

    /// Runs it, and passes on what it prints.
    pub async fn read_from_tool(&self, arguments: &[&str], output: Sender) -> Result<(), Error> {
        follow(self.client.exec(&tool_command(arguments)).await?, output).await
    }

    /// Runs it with what `produce` sends as its input.
    pub async fn feed_tool<F: Future<Output = Result<(), Error>>>(
        &self,
        arguments: &[&str],
        produce: impl FnOnce(Sender) -> F,
    ) -> Result<(), Error> {
        let mut process = self.client.exec(&tool_command(arguments).stdin()).await?;
        let mut stdin = process.take_stdin();
        let (sender, mut pieces) = mpsc::channel::<Vec<u8>>(QUEUE);
        let pump = async {
            // It reads on after the tool has ended, so that a producer's error is always its own.
            while let Some(piece) = pieces.recv().await {
                if let Some(open) = &mut stdin
                    && open.write(&piece).await.is_err()
                {
                    stdin = None;
                }
            }
            if let Some(open) = stdin {
                // It fails only if the tool has ended.
                let _ = open.close().await;
            }
        };
        let (produced, (), outcome) =
            tokio::join!(produce(sender), pump, follow(process, mpsc::channel(1).0));
        produced.and(outcome)
    }
}

/// Runs `write` on a thread, with `sender` as its output.
pub async fn write_blocking(
    sender: Sender,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> Result<(), Error> {
    let written = spawn_blocking(move || {
        let mut output = io::BufWriter::with_capacity(4 * CHUNK, Writer(sender));
        write(&mut output).and_then(|()| output.flush())
    });
    written.await.map_err(invalid)
}

/// The error for a command that has not succeeded.
pub fn check_exit(what: &str, Exit { code, reason, .. }: Exit) -> Result<(), Error> {
    match (code, reason) {
        (0, _) => Ok(()),
        (_, Reason::Oom) => {
            Err(Error::Guest(format!("{what} was killed, because the guest ran out of memory")))
        }
        _ => Err(Error::Guest(format!("{what} failed with status {code}"))),
    }
}

fn tool_command(arguments: &[&str]) -> Command {
    Command::new([BUILD_TOOL].iter().chain(arguments)).user("0").dir("/")
}

async fn follow(mut process: Process, output: Sender) -> Result<(), Error> {
    let mut complaint = Vec::new();
    loop {
        match process.next().await? {
            // Whoever has stopped reading has an error of its own.
            Event::Output(Stream::Stdout, bytes) => drop(output.send(bytes).await),
            Event::Output(Stream::Stderr, bytes) if complaint.len() < MAX_COMPLAINT => {
                complaint.extend(bytes)
            }
            Event::Exited(exit) if exit.code != 0 && !complaint.is_empty() => {
                return Err(Error::Guest(printable(String::from_utf8_lossy(&complaint).trim())));
            }
            Event::Exited(exit) => return check_exit("the agent's build tool", exit),
            _ => {}
        }
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(bytes.into()).map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
