//! Measures a sandbox, for whoever asks and for its alerts.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use thawbox_protocol::monitor::Usage;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::{Supervisor, lock};
use crate::control::Sample;
use crate::{Error, QuotaUse, Size, Stats};

/// How long the CPU is watched for one who asks.
const GLANCE: Duration = Duration::from_millis(500);
/// How long a monitor's figures are waited for by one who asks, and before its end. A save holds them up.
const PATIENCE: Duration = Duration::from_secs(15);
/// An hour of them, at the default interval.
const MAX_SAMPLES: usize = 720;

impl Supervisor {
    pub(super) async fn stats(self: &Arc<Self>) -> Result<Stats, Error> {
        let measure = async |before: Option<&(Instant, Stats)>| match timeout(PATIENCE, self.ask_usage())
            .await
        {
            Ok(Ok(usage)) => Ok(self.reading(usage?, before)),
            _ => Err(Error::Supervisor(format!("the monitor of sandbox {} is too busy to answer", self.id))),
        };
        let before = measure(None).await?;
        tokio::time::sleep(GLANCE).await;
        Ok(measure(Some(&before)).await?.1)
    }

    pub(super) async fn samples(self: &Arc<Self>) -> Result<Vec<Sample>, Error> {
        let kept = || Vec::from(lock(&self.samples).clone());
        if kept().is_empty() {
            self.keep_sample(&self.stats().await?);
        }
        Ok(kept())
    }

    fn keep_sample(&self, &Stats { cpu_percent, memory, disk, .. }: &Stats) {
        let mut samples = lock(&self.samples);
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample { time: SystemTime::now(), cpu_percent, memory, disk });
    }

    /// What the supervisor measures itself is reviewed even while the monitor does not answer.
    pub(super) async fn raise_alerts(self: &Arc<Self>) -> Infallible {
        let thresholds = self.config.alerts.thresholds();
        let (mut last, mut usage, mut asked) = ((Instant::now(), Stats::default()), Usage::default(), None);
        loop {
            tokio::time::sleep(thresholds.interval).await;
            thresholds.command_time.into_iter().for_each(|expected| self.review_trails(expected));
            let question = asked.get_or_insert_with(|| self.ask_usage());
            if let Ok(answer) = timeout(thresholds.interval, question).await {
                (usage, asked) = (answer.ok().and_then(Result::ok).unwrap_or(usage), None);
                last = self.reading(usage.clone(), Some(&last));
                self.review(&last);
                self.keep_sample(&last.1);
            } else {
                self.review(&(Instant::now(), Stats { sent: self.wiring.gate.moved()[1], ..last.1.clone() }));
            }
        }
    }

    /// Stops the guest, so that nothing it does is missing from the log, and raises the alerts that are still due.
    pub(super) async fn take_last_look(&self) {
        if let Ok(Ok(usage)) = timeout(PATIENCE, self.machine.monitor.halt()).await {
            self.review(&self.reading(usage, None));
        }
        self.journal.settle().await;
    }

    /// It is a task of its own, since a question that was given up halfway would spoil the next.
    fn ask_usage(self: &Arc<Self>) -> JoinHandle<Result<Usage, thawbox_machine::Error>> {
        let supervisor = Arc::clone(self);
        tokio::spawn(async move { supervisor.machine.monitor.usage().await })
    }

    fn review(&self, (time, stats): &(Instant, Stats)) {
        let alerts = lock(&self.watch).review(*time, stats);
        alerts.into_iter().for_each(|(source, kind, message)| self.journal.alert(source, kind, &message));
    }

    /// The CPU's share is that since the reading `before`.
    fn reading(&self, usage: Usage, before: Option<&(Instant, Stats)>) -> (Instant, Stats) {
        let Usage { pid, cpu, memory, disk, disk_io, share_io, quotas } = usage;
        let (now, limits) = (Instant::now(), self.config.limits);
        let cpus = limits.cpu.unwrap_or(f64::MAX).min(self.shape.cpus.into());
        let busy = |(then, stats): &(Instant, Stats)| {
            (cpu.as_secs_f64() - stats.cpu_seconds) / (now - *then).as_secs_f64() / cpus
        };
        let s3_io = self.gateway.as_ref().map_or([0; 2], |gateway| gateway.moved());
        let [read, written] =
            [0, 1].map(|way| disk_io[way].saturating_add(share_io[way]).saturating_add(s3_io[way]));
        let [received, sent] = self.wiring.gate.moved();
        let stats = Stats {
            id: self.id.clone(),
            name: self.config.name.clone(),
            monitor_pid: pid,
            cpu_percent: (before.map_or(0.0, busy).max(0.0) * 1000.0).round() / 10.0,
            cpu_seconds: cpu.as_millis() as f64 / 1000.0,
            memory,
            memory_limit: limits.memory.map_or(u64::MAX, |size| size.0).min(self.shape.memory),
            disk,
            disk_limit: self.shape.disk,
            read,
            written,
            received,
            sent,
            connections: self.wiring.gate.connections(),
            quotas: self.quotas(quotas),
        };
        (now, stats)
    }

    /// `measured` is what the monitor says of the volumes.
    fn quotas(&self, mut measured: Vec<(String, u64)>) -> Vec<QuotaUse> {
        measured.splice(..0, self.gateway.iter().flat_map(|gateway| gateway.quotas()));
        let volumes =
            self.config.volumes.iter().map(|volume| (volume.share_name(), &volume.target, volume.quota));
        let mounts = self
            .config
            .s3
            .mounts
            .iter()
            .map(|mount| (mount.name(&self.config.s3), &mount.target, mount.quota));
        let describe = |(name, target, quota): (String, &std::path::PathBuf, Option<Size>)| {
            let (_, used) = measured.iter().find(|(measured, _)| *measured == name)?;
            Some(QuotaUse { target: target.display().to_string(), used: *used, limit: quota?.0 })
        };
        volumes.chain(mounts).filter_map(describe).collect()
    }
}
