//! Joins this process's streams, signals and terminal to a command's.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::time::Duration;

use anyhow::Context;
use rustix::process::Signal;
use thawbox_sandbox::{Controls, Error, Event, Exit, Process, Scope, Stdin, Stream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::signals::{self, Signals};
use crate::stdio::{self, say};
use crate::terminal::{self, DetachKeys, Raw};

/// A command that ignores Ctrl-C cannot keep the user for longer than this.
const INTERRUPTS_TO_LEAVE: u32 = 3;
const SIGPIPE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct AttachOptions {
    /// Whether stdin is passed on.
    pub interactive: bool,
    /// Whether the command lives on without this process, so that the user may detach from it.
    pub detachable: bool,
}

pub enum Outcome {
    Exited(Exit),
    /// This process is leaving before the command's end, with this status.
    Left(u8),
}

/// Stays with a command until it ends, or the user leaves.
pub async fn follow(
    mut process: Process,
    signals: &mut Signals,
    attach_options: AttachOptions,
) -> anyhow::Result<Outcome> {
    let controls = process.controls();
    let on_terminal = process.is_on_terminal();
    let raw = (on_terminal && attach_options.interactive).then(Raw::enter).flatten();
    let stdin = process.take_stdin().filter(|_| attach_options.interactive);
    let keys = (raw.is_some() && attach_options.detachable).then(DetachKeys::default);
    let outcome = tokio::select! {
        biased;
        exit = show_output(&mut process) => Outcome::Exited(exit?),
        status = pass_signals(signals, &controls) => Outcome::Left(status),
        detached = pass_input(stdin, keys) => detached.map(|()| Outcome::Left(0)).context("cannot read stdin")?,
        never = pass_resizes(&controls), if on_terminal => match never? {},
    };
    drop(raw);
    match outcome {
        Outcome::Exited(Exit { oom_kills: count @ 1.., .. }) => {
            say(&format!(
                "the sandbox ran out of memory, and killed {count} of the command's processes (see --memory)"
            ));
        }
        Outcome::Left(_) if attach_options.detachable => {
            say(&format!("leaving command {} running", process.pid()))
        }
        _ => {}
    }
    Ok(outcome)
}

async fn show_output(process: &mut Process) -> anyhow::Result<Exit> {
    loop {
        match process.next().await? {
            Event::Output(stream, bytes) => {
                let written = stdio::write(stream, bytes).await;
                if written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
                    // The command would have got this from a pipe of its own.
                    let _ = timeout(SIGPIPE_TIMEOUT, send(process.controls(), Signal::PIPE)).await;
                }
                written.context("cannot write the command's output")?;
            }
            Event::Dropped(stream, count) => {
                let name = if stream == Stream::Stdout { "stdout" } else { "stderr" };
                say(&format!("{count} bytes of {name} were dropped while nobody was attached"));
            }
            Event::Exited(exit) => return Ok(exit),
            _ => {}
        }
    }
}

/// Returns an exit status if the user insists on leaving, or the guest is too hung to take a signal.
async fn pass_signals(signals: &mut Signals, controls: &Controls) -> u8 {
    let mut interrupts = 0;
    let mut sends = JoinSet::new();
    loop {
        tokio::select! {
            signal = signals.next() => {
                interrupts += u32::from(signal == Signal::INT);
                if interrupts == INTERRUPTS_TO_LEAVE {
                    return signals::status(signal);
                }
                let sent = send(controls.clone(), signal);
                sends.spawn(async move { (signal, sent.await) });
            }
            // After any other failure the command or its sandbox has ended, which its output will tell.
            Some(Ok((signal, sent))) = sends.join_next() => if let Err(error @ Error::GuestUnresponsive(_)) = sent {
                say(&format!("cannot pass on the signal: {error}"));
                return signals::status(signal);
            },
        }
    }
}

pub async fn send(controls: Controls, signal: Signal) -> Result<(), Error> {
    controls.signal(signal.as_raw() as u8, Scope::Group).await
}

/// Returns only if the user detaches, or stdin fails.
async fn pass_input(stdin: Option<Stdin>, mut keys: Option<DetachKeys>) -> io::Result<()> {
    let Some(mut stdin) = stdin else { return pending().await };
    loop {
        let typed = stdio::read().await?;
        if typed.is_empty() {
            let _ = stdin.close().await;
            return pending().await;
        }
        let (passed, detach) = match &mut keys {
            Some(keys) => keys.filter(&typed),
            None => (typed, false),
        };
        if stdin.write(&passed).await.is_err() {
            return pending().await;
        }
        if detach {
            return Ok(());
        }
    }
}

async fn pass_resizes(controls: &Controls) -> io::Result<Infallible> {
    let mut changes = signals::listen(Signal::WINCH)?;
    loop {
        // The first time is for a terminal that changed during the start, or is not the one that started it.
        if let Some(size) = terminal::size() {
            let _ = controls.resize(size).await;
        }
        changes.recv().await;
    }
}
