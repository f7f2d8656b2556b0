//! What the project holds itself to.

use serde::Serialize;

use super::Subject::{Firecracker, Qemu, Thawbox};
use super::{Row, Subject};
use crate::Scenario::{self, Cold, File, Memory, Native, Pool, Save, Shares, Size, Warm};

/// It is met if `value` is no more than `limit`. There is no value if its scenario did not run.
#[derive(Debug, Serialize)]
pub struct Target {
    pub name: &'static str,
    pub value: Option<f64>,
    pub limit: f64,
}

/// The medians of a scenario, in the order of its cases.
fn medians(rows: &[Row], scenario: Scenario, subject: Subject) -> impl Iterator<Item = f64> {
    rows.iter()
        .filter(move |row| (row.scenario, row.subject) == (scenario, subject))
        .map(|row| row.percentile(50))
}

/// The comparisons, which hold under emulation too. Starts are compared on the first command.
pub fn ratios(rows: &[Row]) -> Vec<Target> {
    let ours = |scenario| medians(rows, scenario, Thawbox);
    let against =
        |scenario, theirs| Some(ours(scenario).next()? / medians(rows, theirs, Firecracker).next()?);
    let by_size = ours(Size).nth(1).zip(ours(Size).next()).map(|(large, small)| large / small);
    let at_50 = rows.iter().find(|row| row.scenario == Memory && row.case == "each of 50");
    list([
        ("warm start through userfaultfd / Firecracker from a mapped file", against(Warm, File), 0.5),
        ("monitor's own share, native / Firecracker", against(Native, Native), 0.5),
        ("cold start / Firecracker", against(Cold, Cold), 0.8),
        ("save after dirtying 32 MiB / Firecracker's diff snapshot", against(Save, Save), 1.0),
        ("warm start with 4 GiB / with 256 MiB", by_size, 1.2),
        ("host memory per idle sandbox at 50, MiB", at_50.map(|row| row.percentile(50)), 5.0),
        ("start from a pool, through a login shell, ms", ours(Pool).next(), 100.0),
    ])
}

/// Our time over theirs on a shared folder, which is their rate over ours.
pub fn shares(rows: &[Row]) -> Vec<Target> {
    let rate = |subject, case| medians(rows, Shares, subject).nth(case);
    let against = |case| Some(rate(Qemu, case)? / rate(Thawbox, case)?);
    list([
        ("time of a sequential write / QEMU with virtiofsd", against(0), 1.0),
        ("time of a sequential read / QEMU with virtiofsd", against(1), 1.0),
        ("time to create small files / QEMU with virtiofsd", against(2), 1.0),
        ("time to read small files / QEMU with virtiofsd", against(3), 1.0),
    ])
}

/// The times that are meant for hardware virtualization.
pub fn times(rows: &[Row]) -> Vec<Target> {
    let first = |scenario| medians(rows, scenario, Thawbox).next();
    list([
        ("warm start, ms (the promise)", first(Warm), 100.0),
        ("warm start, ms (the aim)", first(Warm), 25.0),
        ("cold start, ms (the aim)", first(Cold), 100.0),
    ])
}

fn list<const N: usize>(targets: [(&'static str, Option<f64>, f64); N]) -> Vec<Target> {
    targets.map(|(name, value, limit)| Target { name, value, limit }).into()
}

#[cfg(test)]
mod tests {
    use super::super::{Sample, Unit};
    use super::*;

    fn row((scenario, subject, value): (Scenario, Subject, f64)) -> Row {
        Row {
            samples: vec![Sample { value, ..Sample::default() }],
            ..Row::new(scenario, subject, "", Unit::Milliseconds)
        }
    }

    #[test]
    fn twice_the_rate_is_half_the_time() {
        let rows = [(Shares, Thawbox, 8.0), (Shares, Qemu, 4.0), (Shares, Thawbox, 1.0)].map(row);
        let values: Vec<_> = shares(&rows).iter().map(|target| target.value).collect();
        assert_eq!(values, [Some(0.5), None, None, None]);
    }

    #[test]
    fn a_target_has_a_value_only_if_both_sides_were_measured() {
        let rows =
            [(Warm, Thawbox, 2.0), (File, Thawbox, 3.0), (File, Firecracker, 8.0), (Cold, Thawbox, 9.0)]
                .map(row);
        let values: Vec<_> = ratios(&rows).iter().map(|target| target.value).collect();
        assert_eq!(values, [Some(0.25), None, None, None, None, None, None]);
    }
}
