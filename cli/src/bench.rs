//! `bench`.

use std::fs::File;
use std::io::Write;
use std::path::{self, PathBuf};

use anyhow::Context;
use clap::Args;
use thawbox_bench::{Plan, QemuPrograms, Scenario};
use thawbox_sandbox::{Host, Size, Time};

use crate::args::{Format, SandboxOptions, word};
use crate::signals::Signals;
use crate::stdio::print_line;

#[derive(Args)]
pub struct BenchOptions {
    /// Any of workload, snapshot, fork, resume, copies, resave, warm, file, cold, uncached, concurrent, size, pool,
    /// exec, stream, save, teardown, memory, stored, shares, s3, network and native, with commas between
    /// [default: all; with --from, snapshot, fork, resume and copies]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = word::<Scenario>)]
    scenario: Vec<Scenario>,
    /// How many samples of each measurement to take
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// How many sandboxes start at once in the concurrent scenario
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..=64))]
    concurrency: u8,
    /// How many idle sandboxes the memory scenario starts
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..))]
    idle: u16,
    /// How many paused sandboxes, and as many snapshots, the stored scenario compares with 5
    #[arg(long, value_name = "N", default_value_t = 5000, value_parser = clap::value_parser!(u16).range(1..))]
    stored: u16,
    /// How many small files the shares scenario creates and reads
    #[arg(long, value_name = "N", default_value_t = 300, value_parser = clap::value_parser!(u16).range(1..))]
    small_files: u16,
    /// How much the built-in workload holds
    #[arg(long, value_name = "SIZE", default_value = "128m")]
    heap: Size,
    /// How much the larger sandbox holds in the resave scenario. The smaller holds a sixteenth
    #[arg(long, value_name = "SIZE", default_value = "1g")]
    resident: Size,
    /// How many copies the larger fork makes in the fork scenario
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u8).range(2..=64))]
    forks: u8,
    /// Firecracker's program, to measure side by side
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// A kernel with Firecracker's recommended config, for it to boot in the cold scenario
    #[arg(long, value_name = "PATH", requires = "firecracker")]
    firecracker_kernel: Option<PathBuf>,
    /// How long Firecracker's guest idles before its snapshot. thawbox's gets a minute
    #[arg(long, value_name = "TIME", default_value = "60s")]
    firecracker_age: Time,
    /// virtiofsd's program, to measure shared folders side by side with it and QEMU
    #[arg(long, value_name = "PATH")]
    virtiofsd: Option<PathBuf>,
    /// QEMU's program [default: qemu-system-x86_64 in PATH]
    #[arg(long, value_name = "PATH", requires = "virtiofsd")]
    qemu: Option<PathBuf>,
    /// rclone's program, to measure S3 mounts side by side with its own
    #[arg(long, value_name = "PATH")]
    rclone: Option<PathBuf>,
    /// Also draw the times in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[arg(long, hide = true)]
    inside: Option<String>,
    /// A command to time instead of echo, python3 and git. With --from, the request to time
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

pub async fn bench(host: &Host, options: BenchOptions) -> anyhow::Result<u8> {
    if let Some(order) = &options.inside {
        print_line(&thawbox_bench::run_inside(host, order).await?)?;
        return Ok(0);
    }
    let qemu = options.qemu.map(program).transpose()?.unwrap_or_else(|| "qemu-system-x86_64".into());
    let mut config = options.sandbox.into_config()?;
    let from = config.from.take();
    let all: &[Scenario] = if from.is_some() { &Scenario::FROM_SNAPSHOT } else { &Scenario::ALL };
    let plan = Plan {
        config,
        from,
        scenarios: if options.scenario.is_empty() { all.into() } else { options.scenario },
        runs: options.runs.into(),
        concurrency: options.concurrency.into(),
        idle: options.idle.into(),
        stored: options.stored.into(),
        small_files: options.small_files.into(),
        heap: options.heap,
        resident: options.resident,
        forks: options.forks.into(),
        command: options.command,
        firecracker: options.firecracker.map(path::absolute).transpose()?,
        firecracker_kernel: options.firecracker_kernel.map(program).transpose()?,
        firecracker_age: options.firecracker_age,
        rclone: options.rclone.map(program).transpose()?,
        qemu: options.virtiofsd.map(program).transpose()?.map(|virtiofsd| QemuPrograms { qemu, virtiofsd }),
    };
    // A bad path is found before the minutes that the measurements take.
    let create =
        |path: PathBuf| File::create(&path).with_context(|| format!("cannot create {}", path.display()));
    let chart = options.svg.map(create).transpose()?;
    let report = match Signals::catch()?.interrupt(thawbox_bench::run(host, plan)).await {
        Ok(report) => report?,
        Err(status) => return Ok(status),
    };
    if let Some(mut file) = chart {
        file.write_all(report.chart().as_bytes()).context("cannot write the chart")?;
    }
    print_line(&if options.format.json {
        thawbox_audit::json::to_pretty(&report.json())?
    } else {
        report.table()?
    })?;
    Ok(0)
}

fn program(path: PathBuf) -> anyhow::Result<PathBuf> {
    path.metadata()
        .and_then(|_| path::absolute(&path))
        .with_context(|| format!("cannot find {}", path.display()))
}
