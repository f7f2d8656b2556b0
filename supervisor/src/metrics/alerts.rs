//! Tells which measurements call for an alert. Each is raised once, and again only after it has passed.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use thawbox_api::Stats;
use thawbox_api::config::{Size, Thresholds, Time};
use thawbox_audit::Source;

const MINUTE: Duration = Duration::from_secs(60);

/// Who measured it, its kind, and its message.
type Alert = (Source, &'static str, String);

pub struct AlertEvaluator {
    thresholds: Thresholds,
    /// When the CPU was last under its threshold.
    calm: Instant,
    /// Totals of I/O and of egress, from the last that is a minute old.
    totals: VecDeque<(Instant, [u64; 2])>,
    raised: BTreeSet<String>,
}

impl AlertEvaluator {
    pub fn new(thresholds: Thresholds, began: Instant) -> Self {
        Self { thresholds, calm: began, totals: [(began, [0; 2])].into(), raised: BTreeSet::new() }
    }

    pub fn review(&mut self, now: Instant, stats: &Stats) -> Vec<Alert> {
        let current = self.breaches(now, stats);
        let raised =
            std::mem::replace(&mut self.raised, current.iter().map(|alert| alert.2.clone()).collect());
        current.into_iter().filter(|alert| !raised.contains(&alert.2)).collect()
    }

    /// A message holds no measurement, so it also tells one breach from another.
    fn breaches(&mut self, now: Instant, stats: &Stats) -> Vec<Alert> {
        let Thresholds { cpu, cpu_for, memory, disk, io, egress, .. } = self.thresholds;
        let mut found = Vec::new();
        match cpu.filter(|cpu| stats.cpu_percent > *cpu) {
            None => self.calm = now,
            Some(_) if now - self.calm < cpu_for => {}
            Some(cpu) => found.push((
                Source::Monitor,
                "cpu",
                format!("the CPU has been over {cpu}% for {}", Time(cpu_for)),
            )),
        }
        let mut spaces = vec![
            ("memory", memory, "the memory".to_owned(), stats.memory, stats.memory_limit),
            ("disk", disk, "the disk".to_owned(), stats.disk, stats.disk_limit),
        ];
        let quotas = stats.quotas.iter();
        spaces.extend(
            quotas.map(|quota| {
                ("quota", disk, format!("the quota of {}", quota.target), quota.used, quota.limit)
            }),
        );
        for (kind, threshold, what, used, limit) in spaces {
            if let Some(percent) = threshold.filter(|percent| used as f64 * 100.0 > percent * limit as f64) {
                found.push((
                    Source::Monitor,
                    kind,
                    format!("over {percent}% of {what}, {}, is in use", Size(limit)),
                ));
            }
        }
        let totals = [stats.read.saturating_add(stats.written), stats.sent];
        while self.totals.get(1).is_some_and(|(then, _)| now - *then >= MINUTE) {
            self.totals.pop_front();
        }
        let (then, earlier) = self.totals[0];
        self.totals.push_back((now, totals));
        // With readings that are far apart, it is the average minute.
        let minutes = (now - then).div_duration_f64(MINUTE).max(1.0);
        let flows = [
            (Source::Monitor, "io", io, "read and written"),
            (Source::Supervisor, "egress", egress, "sent out"),
        ];
        for (index, (source, kind, threshold, verb)) in flows.into_iter().enumerate() {
            let moved = totals[index].saturating_sub(earlier[index]) as f64 / minutes;
            if let Some(bytes) = threshold.filter(|bytes| moved > *bytes as f64) {
                found.push((source, kind, format!("over {} was {verb} within a minute", Size(bytes))));
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use thawbox_api::config::{Accel, Config};
    use thawbox_api::{QuotaUse, SandboxSpec};

    /// The seconds at which the default alerts are raised, over five minutes of readings.
    fn raised(reading: impl Fn(u64, &mut Stats)) -> Vec<(u64, &'static str)> {
        let began = Instant::now();
        let mut evaluator = AlertEvaluator::new(
            SandboxSpec::resolve(&Config::default(), |_| Ok(Accel::Kvm)).unwrap().alerts,
            began,
        );
        let review = |second| {
            let mut stats = Stats::default();
            stats.memory_limit = 100;
            stats.disk_limit = 100;
            reading(second, &mut stats);
            evaluator
                .review(began + Duration::from_secs(second), &stats)
                .into_iter()
                .map(move |alert| (second, alert.1))
        };
        (5..=300).step_by(5).flat_map(review).collect()
    }

    #[test]
    fn the_cpu_must_be_busy_for_a_minute_without_a_break() {
        let found =
            raised(|second, stats| stats.cpu_percent = if [50, 200].contains(&second) { 80.0 } else { 81.0 });
        assert_eq!(found, [(110, "cpu"), (260, "cpu")]);
    }

    #[test]
    fn memory_disk_and_quotas_have_their_own_thresholds() {
        let found = raised(|second, stats| {
            (stats.memory, stats.disk) = (second / 2, second / 2);
            stats.quotas = vec![QuotaUse::new("/out".into(), second, 100)];
        });
        assert_eq!(found, [(90, "quota"), (175, "disk"), (185, "memory")]);
    }

    #[test]
    fn a_burst_is_unusual_and_a_steady_trickle_of_more_in_all_is_not() {
        assert_eq!(raised(|second, stats| (stats.sent, stats.read) = (second << 20, second << 26)), []);
        let burst = |second, stats: &mut Stats| {
            (stats.sent, stats.written) = if second >= 100 { (101 << 20, 6 << 30) } else { (0, 0) };
        };
        assert_eq!(raised(burst), [(100, "io"), (100, "egress")]);
    }
}
