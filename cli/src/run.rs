//! `run`, `exec` and `attach`.

use std::ffi::OsString;
use std::pin::pin;

use thawbox_sandbox::{Config, Error, Host, Process};

use crate::args::ExecOptions;
use crate::attach::{self, Manner, Outcome};
use crate::report::Report;
use crate::signals::Signals;
use crate::stdio::print_line;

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
            Ok(pid) => sandbox.remove_after(pid).await?,
            Err(error) => return sandbox.remove().await.and(Err(error)).map_err(Into::into),
        }
        print_line(sandbox.id())?;
        return Ok(0);
    }
    let (mut report, mut signals) = (Report::begin(options.report.as_deref())?, Signals::catch()?);
    let outcome = async {
        let (sandbox, process) = match signals.interrupt(host.run(config, &command)).await {
            Ok(started) => started?,
            Err(status) => return Ok(Outcome::Left(status)),
        };
        report.note_launch(Some(&sandbox));
        let manner = Manner { interactive: options.interactive, detachable: false };
        let outcome = attach::follow(process, &mut signals, manner).await;
        match signals.interrupt(sandbox.dismiss()).await {
            Ok(flushed) => outcome.and_then(|outcome| Ok(flushed.map(|()| outcome)?)),
            Err(status) => Ok(Outcome::Left(status)),
        }
    };
    let outcome = outcome.await;
    report.finish(outcome)
}

pub async fn exec(host: &Host, id: &str, options: &ExecOptions, argv: &[OsString]) -> anyhow::Result<u8> {
    let command = options.command(argv)?;
    if options.detach {
        print_line(&host.open(id).await?.spawn(&command).await?.to_string())?;
        return Ok(0);
    }
    let launch = async { host.open(id).await?.exec(&command).await };
    let manner = Manner { interactive: options.interactive, detachable: true };
    stay_with(launch, manner, Report::begin(options.report.as_deref())?).await
}

pub async fn attach(host: &Host, id: &str, pid: u32, interactive: bool) -> anyhow::Result<u8> {
    let launch = async { host.open(id).await?.attach(pid).await };
    stay_with(launch, Manner { interactive, detachable: true }, Report::begin(None)?).await
}

/// Follows the command that `launch` leads to. That may be running before `launch` says so, so a first signal
/// is kept for it, and only a second one ends the wait.
pub async fn stay_with(
    launch: impl Future<Output = Result<Process, Error>>,
    manner: Manner,
    mut report: Report,
) -> anyhow::Result<u8> {
    let (mut launch, mut signals) = (pin!(launch), Signals::catch()?);
    let outcome = async {
        let process = tokio::select! {
            process = &mut launch => process?,
            signal = signals.next() => match signals.interrupt(launch).await {
                Ok(process) => process.inspect(|process| drop(tokio::spawn(attach::send(process.controls(), signal))))?,
                Err(status) => return Ok(Outcome::Left(status)),
            },
        };
        report.note_launch(None);
        attach::follow(process, &mut signals, manner).await
    };
    let outcome = outcome.await;
    report.finish(outcome)
}
