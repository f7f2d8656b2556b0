//! Measures a sandbox, for whoever asks and for its alerts.

mod alerts;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use alerts::AlertEvaluator;
use thawbox_api::config::Size;
use thawbox_api::config::s3::mount_name;
use thawbox_api::config::volume::volume_name;
use thawbox_api::{Error, QuotaUse, Sample, SandboxSpec, Stats, Totals};
use thawbox_egress::EgressProxy;
use thawbox_protocol::lock;
use thawbox_protocol::monitor::Usage;
use thawbox_s3::Gateway;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::audit::{AuditSink, CommandAudit};

/// How long the CPU is watched for one who asks.
const CPU_WINDOW: Duration = Duration::from_millis(500);
/// How long a monitor's figures are waited for by one who asks, and before its end. A save holds them up.
const USAGE_TIMEOUT: Duration = Duration::from_secs(15);
/// An hour of them, at the default interval.
const MAX_SAMPLES: usize = 720;

/// What is measured, and who hears of the alerts.
pub struct MetricSources {
    pub id: String,
    pub spec: Arc<SandboxSpec>,
    pub agent: Arc<Agent>,
    pub proxy: Arc<EgressProxy>,
    pub gateway: Option<Arc<Gateway>>,
    pub commands: Arc<CommandAudit>,
    pub audit: Arc<AuditSink>,
}

pub struct Metrics {
    sources: MetricSources,
    evaluator: Mutex<AlertEvaluator>,
    samples: Mutex<VecDeque<Sample>>,
}

type Reading = (Instant, Stats);

impl Metrics {
    pub fn new(sources: MetricSources) -> Self {
        let evaluator = Mutex::new(AlertEvaluator::new(sources.spec.alerts, Instant::now()));
        Self { sources, evaluator, samples: Mutex::default() }
    }

    pub async fn stats(&self) -> Result<Stats, Error> {
        let before = self.measure(None).await?;
        tokio::time::sleep(CPU_WINDOW).await;
        Ok(self.measure(Some(&before)).await?.1)
    }

    async fn measure(&self, before: Option<&Reading>) -> Result<Reading, Error> {
        match timeout(USAGE_TIMEOUT, self.ask_usage()).await {
            Ok(Ok(usage)) => Ok(self.reading(usage?, before)),
            _ => Err(Error::Supervisor(format!(
                "the monitor of sandbox {} is too busy to answer",
                self.sources.id
            ))),
        }
    }

    /// The latest samples, oldest first. There is at least one.
    pub async fn samples(&self) -> Result<Vec<Sample>, Error> {
        if lock(&self.samples).is_empty() {
            self.keep_sample(&self.stats().await?);
        }
        Ok(lock(&self.samples).clone().into())
    }

    pub fn totals(&self) -> Totals {
        let MetricSources { audit, gateway, proxy, .. } = &self.sources;
        let (memory, disk) =
            lock(&self.samples).back().map(|sample| (sample.memory, sample.disk)).unwrap_or_default();
        Totals {
            memory,
            disk,
            network_bytes: proxy.bytes_transferred(),
            s3_bytes: gateway.as_ref().map_or([0; 2], |gateway| gateway.bytes_transferred()),
            ..audit.totals()
        }
    }

    fn keep_sample(&self, &Stats { cpu_percent, memory, disk, .. }: &Stats) {
        let mut samples = lock(&self.samples);
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample { time: SystemTime::now(), cpu_percent, memory, disk });
    }

    /// What the supervisor measures itself is reviewed even while the monitor does not answer.
    pub async fn raise_alerts(&self) -> Infallible {
        let thresholds = self.sources.spec.alerts;
        let mut last = (Instant::now(), Stats::default());
        let mut usage = Usage::default();
        let mut asked = None;
        loop {
            tokio::time::sleep(thresholds.interval).await;
            if let Some(expected) = thresholds.command_time {
                self.sources.commands.alert_on_slow(expected);
            }
            let question = asked.get_or_insert_with(|| self.ask_usage());
            if let Ok(answer) = timeout(thresholds.interval, question).await {
                asked = None;
                usage = answer.ok().and_then(Result::ok).unwrap_or(usage);
                last = self.reading(usage.clone(), Some(&last));
                self.review(&last);
                self.keep_sample(&last.1);
            } else {
                let mut stats = last.1.clone();
                stats.sent = self.sources.proxy.bytes_transferred()[1];
                self.review(&(Instant::now(), stats));
            }
        }
    }

    /// Stops the guest, and raises the alerts that are still due.
    pub async fn halt_and_review(&self) {
        match timeout(USAGE_TIMEOUT, self.sources.agent.vm.monitor.halt()).await {
            Ok(Ok(usage)) => self.review(&self.reading(usage, None)),
            Ok(Err(error)) => tracing::debug!(%error, "the monitor has given no final figures"),
            Err(_) => tracing::warn!("the monitor does not answer, and is killed"),
        }
    }

    /// It is a task of its own, so that a slow answer can be waited for again.
    fn ask_usage(&self) -> JoinHandle<Result<Usage, thawbox_vmm_client::Error>> {
        let agent = Arc::clone(&self.sources.agent);
        tokio::spawn(async move { agent.vm.monitor.usage().await })
    }

    fn review(&self, (time, stats): &Reading) {
        let alerts = lock(&self.evaluator).review(*time, stats);
        for (source, kind, message) in alerts {
            self.sources.audit.alert(source, kind, &message);
        }
    }

    /// The CPU's share is that since the reading `before`.
    fn reading(&self, usage: Usage, before: Option<&Reading>) -> Reading {
        let Usage { pid, cpu, memory, disk, own_disk, disk_io, volume_io, quotas } = usage;
        let MetricSources { id, spec, proxy, gateway, .. } = &self.sources;
        let now = Instant::now();
        let limits = spec.config().limits;
        let size = spec.machine.size;
        let cpus = limits.cpu.unwrap_or(f64::MAX).min(size.cpus.into());
        let busy = |(then, stats): &Reading| {
            (cpu.as_secs_f64() - stats.cpu_seconds) / (now - *then).as_secs_f64() / cpus
        };
        let s3_io = gateway.as_ref().map_or([0; 2], |gateway| gateway.bytes_transferred());
        let mut stats = Stats::default();
        stats.id.clone_from(id);
        stats.name.clone_from(&spec.config().name);
        stats.monitor_pid = pid;
        stats.cpu_percent = (before.map_or(0.0, busy).max(0.0) * 1000.0).round() / 10.0;
        stats.cpu_seconds = cpu.as_millis() as f64 / 1000.0;
        stats.memory = memory;
        stats.memory_limit = limits.memory.map_or(u64::MAX, |size| size.0).min(size.memory);
        stats.disk = disk;
        stats.own_disk = own_disk;
        stats.disk_limit = size.disk;
        [stats.read, stats.written] =
            [0, 1].map(|way| disk_io[way].saturating_add(volume_io[way]).saturating_add(s3_io[way]));
        [stats.received, stats.sent] = proxy.bytes_transferred();
        stats.connections = proxy.connections();
        stats.quotas = self.quotas(quotas);
        (now, stats)
    }

    /// `measured` is what the monitor says of the volumes.
    fn quotas(&self, mut measured: Vec<(String, u64)>) -> Vec<QuotaUse> {
        measured.splice(..0, self.sources.gateway.iter().flat_map(|gateway| gateway.quotas()));
        let config = self.sources.spec.config();
        let describe = |name: String, target: &Path, quota: Option<Size>| {
            let (_, used) = measured.iter().find(|(measured, _)| *measured == name)?;
            Some(QuotaUse::new(target.display().to_string(), *used, quota?.0))
        };
        let volumes = config
            .volumes
            .iter()
            .filter_map(|volume| describe(volume_name(volume), &volume.target, volume.quota));
        let mounts = config.s3.mounts.iter();
        volumes
            .chain(
                mounts
                    .filter_map(|mount| describe(mount_name(mount, &config.s3), &mount.target, mount.quota)),
            )
            .collect()
    }
}
