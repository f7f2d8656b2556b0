//! `doctor --self-test`: takes real sandboxes through all that depends on this host's CPU and kernel.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, ensure};
use serde::Deserialize;
use thawbox_protocol::text::printable;
use thawbox_sandbox::{Accel, Command, Config, Host, Jail, OrNone, Sandbox, Time, Volume};
use tokio::time::timeout;

use super::{Check, Finding, Health};
use crate::signals::Signals;
use crate::stdio::say;

const PROBE: &str = include_str!("probe.py");
const COUNTER: &str = "n=0; while read _; do n=$((n + 1)); echo $n >/dev/shm/answer; done <>/dev/shm/ask";
const WARM_STARTS: usize = 11;
const PROMISE: Duration = Duration::from_millis(100);
/// A guest's clock is set by a message, which a busy host can delay.
const CLOCK_SLACK_SECONDS: f64 = 2.0;
/// For a command, and for a sandbox that this process leaves behind if it is killed.
const TIMEOUT: Duration = Duration::from_secs(180);

/// What `probe.py` prints.
#[derive(Deserialize)]
struct Reading {
    count: u32,
    /// That of each vCPU.
    tsc: Vec<u64>,
    overslept: f64,
    random: String,
    monotonic: f64,
    wall: f64,
}

/// What a bug report needs to say about the host. It has no name or address in it.
pub fn describe_host() -> Check {
    let field = |path, name: &str| {
        let text = fs::read_to_string(path).unwrap_or_default();
        let value = text.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("unknown");
        printable(value.trim_matches([' ', '\t', ':', '"']))
    };
    let detail = format!(
        "thawbox {}; {}, Linux {}; {} of {}, microcode {}; {}",
        env!("CARGO_PKG_VERSION"),
        field("/etc/os-release", "PRETTY_NAME="),
        rustix::system::uname().release().to_string_lossy(),
        std::thread::available_parallelism().map_or(1, usize::from),
        field("/proc/cpuinfo", "model name"),
        field("/proc/cpuinfo", "microcode"),
        if rustix::process::geteuid().is_root() { "as root" } else { "not as root" },
    );
    Check { name: "host", health: Health::Ok, detail }
}

/// Works in a home folder of its own, and leaves nothing there. The inner error is the exit status after a signal.
pub async fn run(host: &Host, signals: &mut Signals) -> anyhow::Result<Result<Vec<Check>, u8>> {
    let node = host.as_ref();
    thawbox_store::create_private(node.home.path())?;
    // Beside the user's snapshots, and so on the disk that those are on. A volume may not be there.
    let home = tempfile::tempdir_in(node.home.path()).context("cannot make a scratch folder")?;
    let volume = tempfile::tempdir().context("cannot make a scratch folder")?;
    let host = host.clone().with_home(home.path())?;
    let mut config = Config::default();
    config.accel = Some(node.choose_accel(Accel::Auto)?);
    config.lease = Some(OrNone(Some(Time(TIMEOUT))));

    let results = signals.interrupt(Box::pin(test_all(&host, &config, volume.path()))).await;
    for sandbox in host.list().await? {
        host.discard(&sandbox.id).await?;
    }
    for snapshot in host.snapshots().await? {
        host.remove_snapshot(&snapshot.name).await?;
    }
    Ok(results)
}

async fn test_all(host: &Host, config: &Config, volume: &Path) -> Vec<Check> {
    let mut checks = Vec::new();
    let mut step = async |name, test: &mut (dyn Future<Output = anyhow::Result<Finding>> + Unpin)| {
        say(&format!("testing: {name}"));
        let (health, detail) = test.await.unwrap_or_else(|error| (Health::Error, format!("{error:#}")));
        checks.push(Check { name, health, detail });
    };
    let several = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 4) as u32;
    step("one vcpu", &mut Box::pin(test_copies(host, config, 1))).await;
    step("several vcpus", &mut Box::pin(test_copies(host, config, several))).await;
    step("strict jail", &mut Box::pin(test_jail(host, config, volume))).await;
    step("warm start", &mut Box::pin(time_starts(host, config))).await;
    checks
}

/// Saves, forks and resumes a sandbox. Each copy must go on from where that was, with entropy of its own.
async fn test_copies(host: &Host, config: &Config, cpus: u32) -> anyhow::Result<Finding> {
    let mut config = config.clone();
    config.cpus = Some(cpus);
    let original = host.create(&config).await.context("the start failed")?;
    output(&original, ["mkfifo", "/dev/shm/ask", "/dev/shm/answer"]).await?;
    original.spawn(&Command::new(["sh", "-c", COUNTER])).await?;
    let before = probe(&original).await.context("after the start")?;
    ensure!(before.tsc.len() == cpus as usize, "only {} of {cpus} vCPUs have started", before.tsc.len());

    let name = format!("self-test-{cpus}");
    host.save(&original, &name, false).await.context("the save failed")?;
    config.from = Some(name);
    let mut randoms = BTreeSet::from([before.random.clone()]);
    let mut overslept = before.overslept;
    let mut check = async |what: &str, copy: Result<Sandbox, _>| {
        let copy = copy.with_context(|| format!("the {what} failed"))?;
        let after = probe(&copy).await.and_then(|after| compare(&before, &after).map(|()| after));
        let after = after.with_context(|| format!("after the {what}"))?;
        ensure!(randoms.insert(after.random), "after the {what}: it has another guest's random numbers");
        overslept = overslept.max(after.overslept);
        Ok(copy.remove().await?)
    };
    check("start from a snapshot", host.start(&config).await).await?;
    check("fork", host.fork(&original, 1, false).await.map(|mut forks| forks.remove(0))).await?;
    original.pause().await.context("the pause failed")?;
    check("resume", host.resume(original.id()).await).await?;
    let late = overslept * 1e3;
    let detail = format!(
        "with {cpus}: start, save, fork, resume, clocks and entropy work; timers were at most {late:.1} ms late"
    );
    Ok((Health::Ok, detail))
}

async fn probe(sandbox: &Sandbox) -> anyhow::Result<Reading> {
    let now = || UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let earliest = now();
    let reading: Reading = serde_json::from_slice(&output(sandbox, ["python3", "-I", "-c", PROBE]).await?)?;
    let error = reading.wall - reading.wall.max(earliest).min(now());
    ensure!(error.abs() <= CLOCK_SLACK_SECONDS, "its wall clock is out by {error:.1} s");
    ensure!(reading.tsc.is_sorted(), "its vCPUs' time stamp counters disagree: {:?}", reading.tsc);
    Ok(reading)
}

fn compare(before: &Reading, after: &Reading) -> anyhow::Result<()> {
    ensure!(
        after.count == before.count + 1,
        "a process has lost its memory: it counted {} and then {}",
        before.count,
        after.count
    );
    ensure!(after.tsc.len() == before.tsc.len(), "it has only {} vCPUs", after.tsc.len());
    ensure!(
        after.tsc.first() > before.tsc.last(),
        "its time stamp counter went back, from {:?} to {:?}",
        before.tsc,
        after.tsc
    );
    ensure!(after.monotonic > before.monotonic, "its monotonic clock went back");
    Ok(())
}

async fn output<const N: usize>(sandbox: &Sandbox, argv: [&str; N]) -> anyhow::Result<Vec<u8>> {
    let run = async { sandbox.exec(&Command::new(argv)).await?.output().await };
    let output = timeout(TIMEOUT, run).await.with_context(|| format!("{} hangs", argv[0]))??;
    let complaint = printable(String::from_utf8_lossy(&output.stderr).trim());
    ensure!(output.exit.code == 0, "{} exited with {}: {complaint}", argv[0], output.exit.code);
    Ok(output.stdout)
}

/// A volume needs every layer of the jail, and the most system calls.
async fn test_jail(host: &Host, config: &Config, volume: &Path) -> anyhow::Result<Finding> {
    let mut config = config.clone();
    config.volumes = vec![Volume::new(volume, "/volume")];
    let write = async |config: &Config, text: &str| {
        let sandbox = host.start(config).await?;
        output(&sandbox, ["sh", "-c", "printf $0 >/volume/file && sync /volume/file", text]).await?;
        ensure!(fs::read_to_string(volume.join("file"))? == text, "a write has not reached the volume");
        Ok(sandbox.remove().await?)
    };
    write(&config, "on").await?;
    config.jail = Some(Jail::Strict);
    Ok(match write(&config, "strict").await {
        Ok(()) => (Health::Ok, "a sandbox with a volume works in it".into()),
        Err(error) => (Health::Warning, format!("a volume works only without it: {error:#}")),
    })
}

/// From the call to the end of `echo`.
async fn time_starts(host: &Host, config: &Config) -> anyhow::Result<Finding> {
    let mut times = Vec::new();
    for _ in 0..WARM_STARTS {
        let began = Instant::now();
        let (sandbox, process) = host.run(config, &Command::new(["/bin/echo", "ready"])).await?;
        let output = timeout(TIMEOUT, process.output()).await.context("echo hangs")??;
        times.push(began.elapsed());
        ensure!(output.stdout == b"ready\n", "echo printed something else");
        sandbox.remove().await?;
    }
    times.sort();
    let median = times[WARM_STARTS / 2];
    let (health, verdict) = match config.accel {
        Some(Accel::Emulated) => (Health::Warning, "emulated, which says nothing about"),
        _ if median <= PROMISE => (Health::Ok, "within"),
        _ => (Health::Warning, "over"),
    };
    let [least, median, most] =
        [times[0], median, times[WARM_STARTS - 1]].map(|time| time.as_secs_f64() * 1e3);
    let spread = format!("median of {WARM_STARTS}, from {least:.0} to {most:.0}");
    Ok((health, format!("{median:.0} ms ({spread}): {verdict} the promise of {} ms", PROMISE.as_millis())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_has_lost_memory_or_time_is_found_out() {
        let reading = |count, tsc: &[u64], monotonic| Reading {
            count,
            tsc: tsc.into(),
            monotonic,
            overslept: 0.0,
            random: String::new(),
            wall: 0.0,
        };
        let before = reading(1, &[10, 20], 5.0);
        compare(&before, &reading(2, &[30, 40], 6.0)).unwrap();
        for (after, cause) in [
            (reading(1, &[30, 40], 6.0), "memory"),
            (reading(2, &[30], 6.0), "vCPUs"),
            (reading(2, &[15, 40], 6.0), "time stamp"),
            (reading(2, &[30, 40], 4.0), "monotonic"),
        ] {
            assert!(compare(&before, &after).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
