//! The samples of one measurement.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Scenario;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub scenario: Scenario,
    pub subject: Subject,
    /// The command, or whatever else tells the scenario's rows apart.
    pub case: String,
    pub unit: Unit,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    Thawbox,
    Firecracker,
    #[serde(rename = "firecracker-2m")]
    FirecrackerHugePages,
    Qemu,
    Rclone,
}

impl Subject {
    pub fn is_firecracker(self) -> bool {
        matches!(self, Self::Firecracker | Self::FirecrackerHugePages)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    #[serde(rename = "ms")]
    Milliseconds,
    #[serde(rename = "MiB/s")]
    MebibytesPerSecond,
    #[serde(rename = "MiB")]
    Mebibytes,
    #[serde(rename = "files/s")]
    FilesPerSecond,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub value: f64,
    /// The phases of a time, the kinds of memory, or a count of requests.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: BTreeMap<String, f64>,
    /// For a start, from the monitor's spawn to the command's end. Otherwise, during what was timed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counters: Option<Counts>,
}

/// What a guest has cost its host.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub exits: u64,
    pub page_faults: u64,
    pub pager_faults: u64,
    pub bytes_copied: u64,
}

impl Counts {
    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            exits: operation(self.exits, other.exits),
            page_faults: operation(self.page_faults, other.page_faults),
            pager_faults: operation(self.pager_faults, other.pager_faults),
            bytes_copied: operation(self.bytes_copied, other.bytes_copied),
        }
    }
}

impl Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}

impl Sample {
    pub fn time(total: Duration, phases: &[(&str, Duration)]) -> Self {
        let milliseconds = |time: Duration| time.as_micros() as f64 / 1000.0;
        let parts = phases.iter().map(|(name, time)| ((*name).to_owned(), milliseconds(*time))).collect();
        Self { value: milliseconds(total), parts, counters: None }
    }

    pub fn with(self, counts: Counts) -> Self {
        Self { counters: Some(counts), ..self }
    }
}

impl Row {
    pub fn new(scenario: Scenario, subject: Subject, case: &str, unit: Unit) -> Self {
        Self { scenario, subject, case: case.to_owned(), unit, samples: Vec::new() }
    }

    /// The least sample that `percent` of the samples do not exceed.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.rank(percent, |sample| Some(sample.value)).unwrap_or(f64::NAN)
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// The median of each part.
    pub fn parts(&self) -> BTreeMap<&str, f64> {
        let names = self.samples.iter().take(1).flat_map(|sample| sample.parts.keys());
        names
            .filter_map(|name| {
                Some((name.as_str(), self.rank(50, |sample| sample.parts.get(name).copied())?))
            })
            .collect()
    }

    /// The median of each counter.
    pub fn counters(&self) -> Option<Counts> {
        let median = |count: fn(Counts) -> u64| {
            Some(self.rank(50, |sample| Some(count(sample.counters?) as f64))? as u64)
        };
        Some(Counts {
            exits: median(|counters| counters.exits)?,
            page_faults: median(|counters| counters.page_faults)?,
            pager_faults: median(|counters| counters.pager_faults)?,
            bytes_copied: median(|counters| counters.bytes_copied)?,
        })
    }

    fn rank(&self, percent: usize, value: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        let mut values: Vec<_> = self.samples.iter().filter_map(value).collect();
        values.sort_by(f64::total_cmp);
        values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let mut row = Row::new(Scenario::Warm, Subject::Thawbox, "", Unit::Milliseconds);
        row.samples =
            (1..=20).rev().map(|value| Sample { value: value.into(), ..Sample::default() }).collect();
        assert_eq!([50, 95, 99].map(|percent| row.percentile(percent)), [10.0, 19.0, 20.0]);
    }
}
