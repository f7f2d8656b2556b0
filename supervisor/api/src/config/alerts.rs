//! The settings of a sandbox's alerts.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use ureq::http::Uri;

use super::{OrNone, Percent, Size, Time};
use crate::Error;

const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// The thresholds of alerts. `none` turns one off.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Alerts {
    /// Of the CPUs that the sandbox may use.
    pub cpu: Option<OrNone<Percent>>,
    /// How long the CPUs must be that busy.
    pub cpu_for: Option<Time>,
    /// Of its memory.
    pub memory: Option<OrNone<Percent>>,
    /// Of its disk, or of any quota.
    pub disk: Option<OrNone<Percent>>,
    /// Whether a denied destination is an alert.
    pub denied: Option<bool>,
    /// How long a command is expected to run at most.
    pub command_time: Option<OrNone<Time>>,
    /// Bytes read and written within a minute, on its disk, volumes and S3 mounts together.
    pub io: Option<OrNone<Size>>,
    /// Bytes sent to the network within a minute.
    pub egress: Option<OrNone<Size>>,
    /// How often the sandbox is measured.
    pub interval: Option<Time>,
    /// An `http://` or `https://` URL to which each alert is posted.
    pub webhook: Option<String>,
}

/// [`Alerts`] with the defaults filled in. `None` is off.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "each field is described in `Alerts`")]
pub struct Thresholds {
    pub cpu: Option<f64>,
    pub cpu_for: Duration,
    pub memory: Option<f64>,
    pub disk: Option<f64>,
    pub denied: bool,
    pub command_time: Option<Duration>,
    pub io: Option<u64>,
    pub egress: Option<u64>,
    pub interval: Duration,
}

impl Alerts {
    pub(super) fn or(self, fallback: Self) -> Self {
        Self {
            cpu: self.cpu.or(fallback.cpu),
            cpu_for: self.cpu_for.or(fallback.cpu_for),
            memory: self.memory.or(fallback.memory),
            disk: self.disk.or(fallback.disk),
            denied: self.denied.or(fallback.denied),
            command_time: self.command_time.or(fallback.command_time),
            io: self.io.or(fallback.io),
            egress: self.egress.or(fallback.egress),
            interval: self.interval.or(fallback.interval),
            webhook: self.webhook.or(fallback.webhook),
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if self.thresholds().interval < MIN_INTERVAL {
            return Err(Error::Invalid(format!("alerts.interval must be at least {}", Time(MIN_INTERVAL))));
        }
        self.webhook().map(drop)
    }

    pub(crate) fn webhook(&self) -> Result<Option<Uri>, Error> {
        let is_http = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
        // It is not quoted, because such a URL is often a secret.
        let invalid = || Error::Invalid("alerts.webhook must be an http:// or https:// URL".into());
        self.webhook.as_ref().map(|url| url.parse().ok().filter(is_http).ok_or_else(invalid)).transpose()
    }

    pub(crate) fn thresholds(&self) -> Thresholds {
        let percent = |set: Option<OrNone<Percent>>, default| set.map_or(Some(default), |set| Some(set.0?.0));
        let size = |set: Option<OrNone<Size>>, default| set.map_or(Some(default), |set| Some(set.0?.0));
        let time = |set: Option<Time>, seconds| set.map_or(Duration::from_secs(seconds), |set| set.0);
        Thresholds {
            cpu: percent(self.cpu, 80.0),
            cpu_for: time(self.cpu_for, 60),
            memory: percent(self.memory, 90.0),
            disk: percent(self.disk, 85.0),
            denied: self.denied.unwrap_or(true),
            command_time: self.command_time.map_or(Some(Duration::from_secs(600)), |set| Some(set.0?.0)),
            io: size(self.io, 5 << 30),
            egress: size(self.egress, 100 << 20),
            interval: time(self.interval, 5),
        }
    }
}
