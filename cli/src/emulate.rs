//! `emulate`.

use std::env;
use std::io::{self, IsTerminal};

use anyhow::{Context, bail};
use thawbox_api::config::s3;
use thawbox_client::Agent;
use thawbox_guest_protocol::agent::AttachMode;
use thawbox_sandbox::{Accel, Command, Host, SandboxInfo};
use thawbox_store::Cache;

use crate::args::Emulate;
use crate::attach::AttachOptions;
use crate::report::Report;
use crate::stdio::print_line;
use crate::{run, terminal};

pub async fn emulate(host: &Host, options: Emulate) -> anyhow::Result<u8> {
    let Emulate { stop, status, broker, confined, argv } = options;
    let emulator = host.as_ref().emulator();
    if let Some(cache) = broker {
        // The name is only for `ps`.
        let _ = rustix::thread::set_name(c"thawbox");
        thawbox_emulator::run_broker(Cache::new(cache)).await?;
    } else if stop {
        if emulator.is_running() {
            flush_emulated(host).await?;
        }
        emulator.stop().await?;
    } else if status {
        let is_running = emulator.is_running() || emulator.unconfined().is_running();
        print_line(if is_running { "running" } else { "stopped" })?;
        return Ok(u8::from(!is_running));
    } else {
        let mut command = Command::new(argv).dir("/").stdin();
        // The confined host runs untrusted code, so it is told nothing of the caller's environment.
        if !confined {
            command = command.dir(env::current_dir().context("cannot find the working folder")?);
            command = env::vars_os().fold(command, |command, (name, value)| command.env(name, value));
        }
        if let Some(size) =
            terminal::size().filter(|_| io::stdin().is_terminal() && io::stdout().is_terminal())
        {
            command = command.terminal(size);
        }
        let init = Agent::of_emulated_host(host.as_ref(), confined);
        let options = AttachOptions { interactive: true, detachable: false };
        return run::stay_with(init.exec(&command, AttachMode::Owned), options, Report::begin(None)?).await;
    }
    Ok(0)
}

/// Uploads the unsent writes of every running sandbox that is emulated.
async fn flush_emulated(host: &Host) -> anyhow::Result<()> {
    // Only a supervisor that answers has a pid in the listing.
    for SandboxInfo { id, .. } in host.list().await?.into_iter().filter(|info| info.pid.is_some()) {
        // One that cannot be opened or asked has ended meanwhile.
        let Ok(sandbox) = host.open(&id).await else { continue };
        let Ok(config) = sandbox.config().await else { continue };
        if config.accel == Some(Accel::Emulated)
            && s3::is_writable(&config.s3)
            && let Err(error) = sandbox.flush().await
        {
            bail!(
                "the emulated host keeps running for sandbox {id}: {error}; `thawbox pause {id}` keeps the files for \
                 later, and `thawbox rm --discard {id}` gives them up"
            );
        }
    }
    Ok(())
}
