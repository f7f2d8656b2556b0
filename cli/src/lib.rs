//! The `thawbox` command: flags in, library calls out.
//!
//! It is a library only so that the packages' completions and manual come from the same definition. Programs use
//! `thawbox-sandbox`.

mod args;
mod attach;
mod audit;
mod bench;
mod build;
mod copy;
mod cow;
mod disk;
mod doctor;
mod emulate;
mod filter;
mod foreground;
mod hints;
mod listings;
mod logs;
mod policy;
mod port;
mod report;
mod run;
mod sandboxes;
mod serve;
mod setup;
mod signals;
mod stats;
mod stdio;
mod terminal;

use std::{env, io, process};

use args::{Action, ImageAction, SnapshotAction};
use clap::{CommandFactory, Parser};
use signals::Signals;
use stdio::{print_line, say};
use thawbox_kernel::Recipe;
use thawbox_sandbox::{Error, Host, Moved, Scope};
use thawbox_supervisor::process::{COLLECT_GARBAGE, SUPERVISE, collect_garbage, detach};
use thawbox_supervisor::{Node, diagnostics};
use tokio::runtime::Builder;

/// The exit status when thawbox itself fails.
const FAILURE: u8 = 125;

/// The definition of the command line.
pub fn command_line() -> clap::Command {
    Action::command()
}

/// The script with which `shell` completes it.
pub fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command_line(), "thawbox", &mut script);
    String::from_utf8_lossy(&script).into()
}

/// Does what this process's arguments ask for, and exits.
pub fn main() -> ! {
    // A supervisor lives long, and would keep the memory that the parser and the other commands' futures take.
    let is = |subcommand| env::args_os().skip(1).eq([subcommand]);
    let status = if is(SUPERVISE) {
        detach();
        drive(Builder::new_current_thread(), supervise())
    } else if is(COLLECT_GARBAGE) {
        detach();
        let collected = Node::of_this_program().and_then(|node| collect_garbage(&node));
        collected.inspect_err(|error| tracing::error!(%error)).map_or(FAILURE, |()| 0)
    } else {
        parse_and_run()
    };
    stdio::flush_messages();
    process::exit(status.into())
}

#[inline(never)]
fn parse_and_run() -> u8 {
    match Action::try_parse() {
        // Only a server has work for more threads, and they would slow the start of every other command.
        Ok(action @ Action::Serve(_)) => drive(Builder::new_multi_thread(), dispatch(action)),
        Ok(action) => {
            match &action {
                Action::Emulate(options) if options.broker.is_some() => diagnostics::install_on_stderr(),
                _ => diagnostics::install(),
            }
            let label = action.long_work();
            let work = Box::pin(dispatch(action));
            match label {
                Some(label) => drive(Builder::new_current_thread(), stdio::busy(label, work)),
                None => drive(Builder::new_current_thread(), work),
            }
        }
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { FAILURE } else { 0 }
        }
    }
}

fn drive(mut runtime: Builder, work: impl Future<Output = anyhow::Result<u8>>) -> u8 {
    // Once there are threads, each growth of the table of descriptors waits for an RCU grace period.
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stdin(), 1023);
    match runtime.enable_all().build() {
        Ok(runtime) => {
            let status = runtime.block_on(Box::pin(work)).unwrap_or_else(|error| fail(&error));
            // A thread may be waiting for stdin.
            runtime.shutdown_background();
            status
        }
        Err(error) => fail(&error.into()),
    }
}

async fn supervise() -> anyhow::Result<u8> {
    let mut signals = Signals::catch()?;
    let supervised = thawbox_supervisor::process::supervise(Node::of_this_program()?, signals.next()).await;
    Ok(supervised.inspect_err(|error| tracing::error!(%error)).map(|()| 0)?)
}

/// Reports an error, and returns the exit status for it.
fn fail(error: &anyhow::Error) -> u8 {
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return signals::status(rustix::process::Signal::PIPE);
    }
    say(&format!("{error:#}{}", hints::hint(error).map(|hint| format!("; {hint}")).unwrap_or_default()));
    status_of(error)
}

fn status_of(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(Error::Overdue) => 124,
        Some(Error::NotExecutable(_)) => 126,
        Some(Error::ProgramNotFound(_)) => 127,
        _ => FAILURE,
    }
}

async fn dispatch(action: Action) -> anyhow::Result<u8> {
    let host = Host::from(Node::of_this_program()?.with_progress(say));
    match action {
        Action::Run { sandbox, exec, command } => {
            return run::run(&host, &sandbox.into_config()?, &exec, &command.argv).await;
        }
        Action::Exec { exec, id, command } => return run::exec(&host, &id, &exec, &command.argv).await,
        Action::Attach { interactive, id, pid } => return run::attach(&host, &id, pid, interactive).await,
        Action::Serve(options) => return serve::serve(host, options).await,
        Action::Build(options) => return build::build(&host, options).await,
        Action::Bench(options) => return bench::bench(&host, options).await,
        Action::Emulate(options) => return emulate::emulate(&host, options).await,
        Action::Doctor(options) => return doctor::doctor(&host, options).await,
        Action::Rm { ids, discard: true } => return Ok(each(&ids, async |id| host.discard(id).await).await),
        Action::Rm { ids, discard: false } => return Ok(each(&ids, async |id| host.remove(id).await).await),
        Action::Snapshot(SnapshotAction::Rm { names }) => {
            return Ok(each(&names, async |name| host.remove_snapshot(name).await).await);
        }
        Action::Image(ImageAction::Rm { names }) => {
            return Ok(each(&names, async |name| host.remove_image(name).await).await);
        }
        Action::Cp { user, source, destination } => {
            return copy::copy(&host, &source, &destination, user.as_deref()).await;
        }
        Action::Setup { kernel_config, kernel_source, default_kernel, templates, sandbox } => {
            let recipe = Recipe { source: kernel_source, fragment: kernel_config };
            let recipe = (default_kernel || recipe != Recipe::default()).then_some(recipe);
            setup::setup(&host, recipe, &templates, &sandbox.into_config()?).await?;
        }
        Action::Create { foreground, env, sandbox } => {
            let mut config = sandbox.into_config()?;
            config.env.extend(
                env.iter().map(|setting| args::text_variable(setting)).collect::<Result<Vec<_>, _>>()?,
            );
            if foreground {
                stdio::queue_messages();
                return foreground::foreground(&host, &config).await;
            }
            print_line(host.create(&config).await?.id())?
        }
        Action::Mcp(sandbox) => {
            stdio::queue_messages();
            thawbox_mcp::serve(host, sandbox.into_config()?, Signals::catch()?.next(), say).await?
        }
        Action::Ps { id, format } => listings::processes(&host.open(&id).await?.processes().await?, format)?,
        Action::Kill { signal, id, pid } => {
            host.open(&id).await?.controls(pid).signal(signal, Scope::Tree).await?
        }
        Action::Ls(options) => sandboxes::list(&host, options).await?,
        Action::Inspect { id } => sandboxes::inspect(&host, &id).await?,
        Action::Logs(options) => logs::logs(&host, options).await?,
        Action::Df(format) => disk::df(&host, format).await?,
        Action::Prune(options) => disk::prune(&host, options).await?,
        Action::Completions { shell } => print_line(completions(shell).trim_end())?,
        Action::Policy(options) => policy::policy(&host, options).await?,
        Action::Port(options) => port::port(&host, options).await?,
        Action::Audit(options) => audit::audit(&host, options).await?,
        Action::Stats(options) => stats::stats(&host, options).await?,
        Action::Pause { id, disk_only: false } => host.open(&id).await?.pause().await?,
        Action::Pause { id, disk_only: true } => host.open(&id).await?.pause_disk().await?,
        Action::Resume { id } => drop(host.resume(&id).await?),
        Action::Fork { id, count, share_writes } => {
            let forks = host.fork_by_id(&id, count.into(), share_writes).await?;
            forks.iter().try_for_each(|fork| print_line(fork.id()))?;
        }
        Action::Snapshot(SnapshotAction::Save(options)) => build::save(&host, options).await?,
        Action::Snapshot(SnapshotAction::Publish { source, name, force }) => {
            host.publish_snapshot(&source, name.as_ref().unwrap_or(&source), force).await?
        }
        Action::Snapshot(SnapshotAction::Push { name, url, options }) => {
            say_moved("uploaded", host.push_snapshot(&name, &url, &options.into_settings()?).await?)
        }
        Action::Snapshot(SnapshotAction::Pull { url, name, force, options }) => {
            say_moved("downloaded", host.pull_snapshot(&url, &name, &options.into_settings()?, force).await?)
        }
        Action::Snapshot(SnapshotAction::Ls(format)) => {
            listings::snapshots(&host.snapshots().await?, format)?
        }
        Action::Image(ImageAction::Import { name, source, force }) => {
            host.import_image(&name, &source, force).await?
        }
        Action::Image(ImageAction::Ls(format)) => listings::images(&host.images()?, format)?,
        Action::Diff(options) => cow::diff(&host, options).await?,
        Action::Fetch(options) => cow::fetch(&host, options).await?,
    }
    Ok(0)
}

fn say_moved(verb: &str, Moved { files, bytes, skipped, .. }: Moved) {
    say(&format!(
        "{verb} {files} of {} files, {:.1} MiB",
        files + skipped,
        bytes as f64 / f64::from(1 << 20)
    ));
}

/// Acts on every key, even after a failure, and returns the exit status.
async fn each(keys: &[String], act: impl AsyncFn(&str) -> Result<(), Error>) -> u8 {
    let mut status = 0;
    for key in keys {
        if let Err(error) = act(key).await {
            status = fail(&error.into());
        }
    }
    status
}
