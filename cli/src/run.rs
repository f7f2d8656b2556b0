//! `run`, `exec` and `attach`.

use std::ffi::OsString;
use std::pin::pin;

use anyhow::Context;
use thawbox_api::{Cause, SHELL};
use thawbox_sandbox::{Config, Error, Host, OnExpiry, Process, Sandbox};
use thawbox_supervisor::Supervisor;

use crate::args::ExecOptions;
use crate::attach::{self, AttachOptions, Outcome};
use crate::report::Report;
use crate::signals::Signals;
use crate::stdio::{busy, print_line};

pub async fn run(
    host: &Host,
    config: &Config,
    options: &ExecOptions,
    argv: &[OsString],
) -> anyhow::Result<u8> {
    let command = options.command(argv)?;
    if options.detach {
        let sandbox = host.create(config).await?;
        match sandbox.spawn(&command).await {
            Ok(pid) => sandbox.as_ref().remove_after(pid).await?,
            Err(error) => return sandbox.remove().await.and(Err(error)).map_err(Into::into),
        }
        print_line(sandbox.id())?;
        return Ok(0);
    }
    let mut report = Report::begin(options.report.as_deref())?;
    let mut signals = Signals::catch()?;
    let outcome = async {
        let (sandbox, process) = match signals.interrupt(busy("starting", host.run(config, &command))).await {
            Ok(started) => started?,
            Err(status) => return Ok(Outcome::Left(status)),
        };
        let supervisor = supervisor_of(&sandbox)?;
        report.note_launch(Some(supervisor));
        let attach_options = AttachOptions { interactive: options.interactive, detachable: false };
        let outcome = attach::follow(process, &mut signals, attach_options).await;
        match await_end(supervisor, &mut signals, supervisor.shut_down(OnExpiry::Remove, Cause::Dropped))
            .await
        {
            Ok(closed) => closed.map_err(Into::into).and(outcome),
            Err(status) => Ok(Outcome::Left(status)),
        }
    };
    let outcome = outcome.await;
    report.finish(outcome)
}

/// The supervisor of a sandbox that this process has started.
pub fn supervisor_of(sandbox: &Sandbox) -> anyhow::Result<&Supervisor> {
    Ok(sandbox.as_ref().supervisor().context("another process supervises the sandbox")?)
}

/// As [`Signals::interrupt`], for work that ends a sandbox. If that may have writes that are not in S3, a signal
/// only gives up their upload, and the work goes on to pause it.
pub async fn await_end<T>(
    supervisor: &Supervisor,
    signals: &mut Signals,
    work: impl Future<Output = T>,
) -> Result<T, u8> {
    let mut work = pin!(work);
    match signals.interrupt(&mut work).await {
        Err(_) if supervisor.interrupt_uploads() => Ok(work.await),
        outcome => outcome,
    }
}

pub async fn exec(host: &Host, id: &str, options: &ExecOptions, argv: &[OsString]) -> anyhow::Result<u8> {
    let shell = SHELL.map(OsString::from);
    let command =
        options.command(if argv.is_empty() && options.tty && !options.args { &shell } else { argv })?;
    if options.detach {
        print_line(&host.open(id).await?.spawn(&command).await?.to_string())?;
        return Ok(0);
    }
    let launch = async { host.open(id).await?.exec(&command).await };
    let attach_options = AttachOptions { interactive: options.interactive, detachable: true };
    stay_with(launch, attach_options, Report::begin(options.report.as_deref())?).await
}

pub async fn attach(host: &Host, id: &str, pid: u32, interactive: bool) -> anyhow::Result<u8> {
    let launch = async { host.open(id).await?.attach(pid).await };
    stay_with(launch, AttachOptions { interactive, detachable: true }, Report::begin(None)?).await
}

/// Follows the command that `launch` leads to. That may be running before `launch` says so, so a first signal
/// is kept for it, and only a second one ends the wait.
pub async fn stay_with(
    launch: impl Future<Output = Result<Process, Error>>,
    attach_options: AttachOptions,
    mut report: Report,
) -> anyhow::Result<u8> {
    let mut launch = pin!(launch);
    let mut signals = Signals::catch()?;
    let outcome = async {
        let process = tokio::select! {
            process = &mut launch => process?,
            signal = signals.next() => match signals.interrupt(launch).await {
                Ok(process) => process.inspect(|process| drop(tokio::spawn(attach::send(process.controls(), signal))))?,
                Err(status) => return Ok(Outcome::Left(status)),
            },
        };
        report.note_launch(None);
        attach::follow(process, &mut signals, attach_options).await
    };
    let outcome = outcome.await;
    report.finish(outcome)
}
