//! What the project holds itself to.

use serde::Serialize;
use thawbox_sandbox::Size;

use super::Subject::{Qemu, Thawbox};
use super::{Row, Subject};
use crate::Scenario::{
    self, Cold, Copies, File, Fork, Memory, Native, Pool, Resave, Resume, Save, Shares, Snapshot, Stream,
    Uncached, Warm, Workload,
};
use crate::plan::ECHO;
use crate::scenarios::RECOMMENDED_KERNEL;
use crate::scenarios::saved::{DEFAULT_START, fork_case, live_case, resave_case, resave_sizes};
use crate::workload::{READ_HEAP_CASE, REQUEST_CASE};

/// It is met if `value` is no more than `limit`. There is no value if its scenario did not run.
#[derive(Debug, Serialize)]
pub struct Target {
    pub name: &'static str,
    pub value: Option<f64>,
    pub limit: f64,
    pub result: &'static str,
}

struct Medians<'a>(&'a [Row]);

impl Medians<'_> {
    fn rows(&self, scenario: Scenario, subject: Subject) -> impl Iterator<Item = &Row> {
        self.0.iter().filter(move |row| (row.scenario, row.subject) == (scenario, subject))
    }

    /// In the order of the scenario's cases.
    fn nth(&self, scenario: Scenario, subject: Subject, index: usize) -> Option<f64> {
        self.rows(scenario, subject).nth(index).map(Row::median)
    }

    fn first(&self, scenario: Scenario) -> Option<f64> {
        self.nth(scenario, Thawbox, 0)
    }

    fn ours(&self, scenario: Scenario, case: &str) -> Option<f64> {
        self.rows(scenario, Thawbox).find(|row| row.case == case).map(Row::median)
    }

    /// Firecracker's, with each kind of pages.
    fn theirs(&self, scenario: Scenario, case: &str) -> impl Iterator<Item = f64> {
        let is_theirs = move |row: &&Row| row.subject.is_firecracker() && row.scenario == scenario;
        self.0.iter().filter(is_theirs).filter(move |row| row.case == case).map(Row::median)
    }

    fn their_best_time(&self, scenario: Scenario, case: &str) -> Option<f64> {
        self.theirs(scenario, case).reduce(f64::min)
    }

    fn against_firecracker(&self, scenario: Scenario, case: &str) -> Option<f64> {
        Some(self.ours(scenario, case)? / self.their_best_time(scenario, case)?)
    }

    fn nth_against_firecracker(&self, scenario: Scenario, index: usize) -> Option<f64> {
        self.against_firecracker(scenario, &self.rows(scenario, Thawbox).nth(index)?.case)
    }

    fn against_own(&self, scenario: Scenario, case: &str, other: &str) -> Option<f64> {
        Some(self.ours(scenario, case)? / self.ours(scenario, other)?)
    }

    fn request(&self, case: &str) -> Option<f64> {
        let apart = self.ours(Snapshot, DEFAULT_START)? + self.ours(Snapshot, &live_case(case))?;
        Some(self.ours(Snapshot, case)? / apart)
    }

    fn warm(&self) -> Option<f64> {
        let ours = self.rows(Warm, Thawbox).next()?;
        let theirs = self.theirs(Warm, &ours.case).chain(self.theirs(File, &ours.case));
        Some(ours.median() / theirs.reduce(f64::min)?)
    }

    fn cold(&self) -> Option<f64> {
        let ours = self.rows(Cold, Thawbox).next()?;
        Some(ours.median() / self.their_best_time(Cold, &format!("{}{RECOMMENDED_KERNEL}", ours.case))?)
    }

    fn hold(&self) -> Option<f64> {
        let ours = self.rows(Save, Thawbox).next()?;
        Some(ours.parts().get("held")? / self.their_best_time(Save, &ours.case)?)
    }

    /// Our time over theirs, which is their rate over ours.
    fn stream(&self, case: &str) -> Option<f64> {
        Some(self.theirs(Stream, case).reduce(f64::max)? / self.ours(Stream, case)?)
    }
}

/// The comparisons, which hold under emulation too. Starts are compared on the first command, and with the faster of
/// Firecracker's ways.
pub fn ratios(rows: &[Row]) -> Vec<Target> {
    let all = Medians(rows);
    let echo = all.against_own(Snapshot, &ECHO.join(" "), DEFAULT_START);
    let [request, heap] = [REQUEST_CASE, READ_HEAP_CASE].map(|case| all.against_firecracker(Workload, case));
    let [one, sixteen] = [1, 16].map(fork_case);
    let [small, large] = resave_sizes(Size(1 << 30)).map(resave_case);
    let per_mebibyte = |case| all.ours(Stream, case).map(|rate| 1000.0 / rate);
    let by_size = all.nth(Scenario::Size, Thawbox, 1).zip(all.first(Scenario::Size));
    list([
        ("snapshot: start / default start", echo, 1.2),
        ("snapshot: start and request / default start + live request", all.request(REQUEST_CASE), 1.5),
        ("snapshot: start and read the heap / default start + live read", all.request(READ_HEAP_CASE), 2.0),
        ("snapshot: start and request / Firecracker", request, 0.5),
        ("snapshot: start and read the heap / Firecracker", heap, 1.0),
        ("snapshot: host memory for each further copy, MiB", all.first(Copies), 16.0),
        ("fork / default start", all.against_own(Fork, &one, DEFAULT_START), 2.0),
        ("resume / default start", all.against_own(Resume, "resume", DEFAULT_START), 2.0),
        ("fork into 16 / fork into 1", all.against_own(Fork, &sixteen, &one), 10.0),
        ("time that a save holds the guest / Firecracker's diff snapshot", all.hold(), 0.5),
        ("whole synced save, native / Firecracker", all.nth_against_firecracker(Native, 1), 1.0),
        ("save of 1 MiB with 1 GiB resident / with 64 MiB", all.against_own(Resave, &large, &small), 1.5),
        ("start with a cold page cache / Firecracker", all.nth_against_firecracker(Uncached, 0), 1.0),
        ("warm start / Firecracker", all.warm(), 0.25),
        ("file streamed in, ms for each MiB", per_mebibyte("in"), 20.0),
        ("file streamed out, ms for each MiB", per_mebibyte("out"), 20.0),
        ("time to stream a file in / over Firecracker's vsock", all.stream("in"), 1.0),
        ("time to stream a file out / over Firecracker's vsock", all.stream("out"), 1.0),
        ("cold start / Firecracker with its recommended kernel", all.cold(), 0.5),
        (
            "monitor's own share of a restore, native / Firecracker",
            all.nth_against_firecracker(Native, 0),
            0.5,
        ),
        ("warm start with 4 GiB / with 256 MiB", by_size.map(|(large, small)| large / small), 1.2),
        ("host memory per idle sandbox at 50, MiB", all.ours(Memory, "each of 50"), 5.0),
        ("start from a pool, through a login shell, ms", all.first(Pool), 100.0),
    ])
}

/// Our time over theirs on a shared folder, which is their rate over ours.
pub fn shares(rows: &[Row]) -> Vec<Target> {
    let all = Medians(rows);
    let against = |case| Some(all.nth(Shares, Qemu, case)? / all.nth(Shares, Thawbox, case)?);
    list([
        ("time of a sequential write / QEMU with virtiofsd", against(0), 1.0),
        ("time of a sequential read / QEMU with virtiofsd", against(1), 1.0),
        ("time to create small files / QEMU with virtiofsd", against(2), 1.0),
        ("time to read small files / QEMU with virtiofsd", against(3), 1.0),
    ])
}

/// The times that are meant for hardware virtualization.
pub fn times(rows: &[Row], is_emulated: bool) -> Vec<Target> {
    let all = Medians(rows);
    let mut targets = list([
        ("warm start, ms (the promise)", all.first(Warm), 100.0),
        ("warm start, ms (the aim)", all.first(Warm), 25.0),
        ("cold start, ms (the aim)", all.first(Cold), 100.0),
    ]);
    for target in targets.iter_mut().filter(|target| is_emulated && target.value.is_some()) {
        target.result = "for hardware; this was emulated";
    }
    targets
}

fn list<const N: usize>(targets: [(&'static str, Option<f64>, f64); N]) -> Vec<Target> {
    let judge = |(name, value, limit)| {
        let result = match value {
            None => "not measured",
            Some(value) if value <= limit => "met",
            Some(_) => "MISSED",
        };
        Target { name, value, limit, result }
    };
    targets.map(judge).into()
}

#[cfg(test)]
mod tests {
    use super::super::{Sample, Unit};
    use super::Subject::{Firecracker, FirecrackerHugePages};
    use super::*;

    fn row((scenario, subject, case, value): (Scenario, Subject, &str, f64)) -> Row {
        Row {
            samples: vec![Sample { value, ..Sample::default() }],
            ..Row::new(scenario, subject, case, Unit::Milliseconds)
        }
    }

    /// The value and the result of each target that has a value.
    fn judged(rows: &[Row]) -> Vec<(f64, &'static str)> {
        ratios(rows).iter().filter_map(|target| Some((target.value?, target.result))).collect()
    }

    #[test]
    fn twice_the_rate_is_half_the_time() {
        let rows = [(Shares, Thawbox, "", 8.0), (Shares, Qemu, "", 4.0), (Shares, Thawbox, "", 1.0)].map(row);
        let values: Vec<_> = shares(&rows).iter().map(|target| target.value).collect();
        assert_eq!(values, [Some(0.5), None, None, None]);
    }

    #[test]
    fn a_target_has_a_value_only_if_both_sides_were_measured() {
        let rows = [
            (Warm, Thawbox, "echo", 2.0),
            (File, Thawbox, "echo", 3.0),
            (File, Firecracker, "echo", 8.0),
            (Cold, Thawbox, "echo", 9.0),
            (Cold, Firecracker, "echo", 9.0),
        ];
        assert_eq!(judged(&rows.map(row)), [(0.25, "met")]);
    }

    #[test]
    fn firecracker_is_judged_by_its_shortest_time_and_its_highest_rate() {
        let rows = [
            (Warm, Thawbox, "echo", 2.0),
            (File, Firecracker, "echo", 8.0),
            (Warm, FirecrackerHugePages, "echo", 4.0),
            (Stream, Thawbox, "in", 100.0),
            (Stream, Firecracker, "in", 200.0),
            (Stream, FirecrackerHugePages, "in", 50.0),
        ];
        assert_eq!(judged(&rows.map(row)), [(0.5, "MISSED"), (10.0, "met"), (2.0, "MISSED")]);
    }

    #[test]
    fn a_first_request_is_compared_with_a_default_start_and_a_live_request_together() {
        let rows = [
            (Snapshot, Thawbox, "default start", 10.0),
            (Snapshot, Thawbox, "request", 20.0),
            (Snapshot, Thawbox, "request, live", 6.0),
            (Snapshot, Thawbox, "request, first time", 900.0),
        ];
        assert_eq!(judged(&rows.map(row)), [(1.25, "met")]);
    }

    #[test]
    fn a_target_that_names_a_size_is_judged_only_at_that_size() {
        let rows = |forks, resident| {
            let [small, large] = resave_sizes(Size(resident)).map(resave_case);
            [
                (Fork, Thawbox, "into 1", 2.0),
                (Fork, Thawbox, &fork_case(forks), 22.0),
                (Resave, Thawbox, &small, 4.0),
                (Resave, Thawbox, &large, 6.0),
            ]
            .map(row)
        };
        assert_eq!(judged(&rows(16, 1 << 30)), [(11.0, "MISSED"), (1.5, "met")]);
        assert_eq!(judged(&rows(2, 16 << 20)), []);
    }
}
