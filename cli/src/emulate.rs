//! `emulate`.

use std::env;
use std::io::{self, IsTerminal};

use anyhow::Context;
use thawbox_sandbox::{Command, Host};

use crate::args::Emulate;
use crate::attach::Manner;
use crate::report::Report;
use crate::stdio::print_line;
use crate::{run, terminal};

pub async fn emulate(host: &Host, Emulate { stop, status, broker, argv }: Emulate) -> anyhow::Result<u8> {
    if let Some(cache) = broker {
        let _ = rustix::thread::set_name(c"thawbox");
        Host::run_broker(cache).await?;
    } else if stop {
        host.stop_emulating().await?;
    } else if status {
        let is_running = host.is_emulating();
        print_line(if is_running { "running" } else { "stopped" })?;
        return Ok(u8::from(!is_running));
    } else {
        let folder = env::current_dir().context("cannot find the working folder")?;
        let mut command = Command::new(argv).dir(folder).stdin();
        command = env::vars_os().fold(command, |command, (name, value)| command.env(name, value));
        if let Some(size) =
            terminal::size().filter(|_| io::stdin().is_terminal() && io::stdout().is_terminal())
        {
            command = command.terminal(size);
        }
        let manner = Manner { interactive: true, detachable: false };
        return run::stay_with(host.emulate(&command), manner, Report::begin(None)?).await;
    }
    Ok(0)
}
