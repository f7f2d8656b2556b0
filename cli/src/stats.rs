//! `stats`: what sandboxes take of the host.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use thawbox_audit::json;
use thawbox_sandbox::{Error, Host, State, Stats};
use tokio::task::JoinSet;

use crate::args::Format;
use crate::listings;
use crate::stdio::{Stdout, print_line};

const INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

#[derive(Args)]
pub struct StatsOptions {
    /// Their ids or names [default: all that run]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Measure again each second, as on a terminal. With --json, each round is one line
    #[arg(short, long, conflicts_with = "no_stream")]
    follow: bool,
    /// Measure once, even on a terminal
    #[arg(long)]
    no_stream: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn stats(
    host: &Host,
    StatsOptions { ids, follow, no_stream, format }: StatsOptions,
) -> anyhow::Result<()> {
    let measure_once = async || {
        if ids.is_empty() {
            of_all(host).await
        } else {
            measure(host, ids.clone()).await.into_iter().collect()
        }
    };
    let redraws = io::stdout().is_terminal() && !format.json && !no_stream;
    if !follow && !redraws {
        return listings::stats(&measure_once().await?, format);
    }
    loop {
        let (measured, ()) = tokio::join!(measure_once(), tokio::time::sleep(INTERVAL));
        let measured = measured?;
        if redraws {
            Stdout.write_all(CLEAR_SCREEN)?;
        }
        if format.json {
            print_line(&json::to_line(&serde_json::json!(measured)))?;
        } else {
            listings::stats(&measured, format)?;
        }
    }
}

/// Of all that run. One that stops meanwhile is left out.
pub async fn of_all(host: &Host) -> Result<Vec<Stats>, Error> {
    let running = host.list().await?.into_iter().filter(|found| found.state == State::Running);
    Ok(measure(host, running.map(|found| found.id).collect()).await.into_iter().flatten().collect())
}

async fn measure(host: &Host, ids: Vec<String>) -> Vec<Result<Stats, Error>> {
    let measure = |(position, id): (usize, String)| {
        let host = host.clone();
        async move { (position, async { host.open(&id).await?.stats().await }.await) }
    };
    let mut measured = ids.into_iter().enumerate().map(measure).collect::<JoinSet<_>>().join_all().await;
    measured.sort_by_key(|(position, _)| *position);
    measured.into_iter().map(|(_, stats)| stats).collect()
}
