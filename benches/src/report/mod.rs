//! A benchmark's results, as JSON, as a table and as a chart.

mod chart;
mod row;
mod targets;

use std::fs;
use std::io::{self, Write};

pub use row::{Counts, Row, Sample, Subject, Unit};
use serde::Serialize;
use serde_json::{Value, json};
use tabwriter::TabWriter;
use targets::Target;
use thawbox_sandbox::printable;

use crate::rounds::FIRST_TIME;
use crate::scenarios::RECOMMENDED_KERNEL;
use crate::{Plan, Scenario};

/// A benchmark's results.
pub struct Report {
    machine: Machine,
    plan: Plan,
    rows: Vec<Row>,
    /// Scenarios that could not run here, and why.
    omissions: Vec<String>,
}

#[derive(Serialize)]
pub struct Machine {
    cpu: String,
    cores: usize,
    memory: u64,
    kernel: String,
    /// Whether everything but the native scenario ran on the emulated host.
    emulated: bool,
}

impl Machine {
    pub fn describe(emulated: bool) -> Self {
        let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let system = rustix::system::sysinfo();
        let model =
            processors.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
        Self {
            cpu: model.unwrap_or("unknown CPU").to_owned(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            memory: system.totalram * u64::from(system.mem_unit),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            emulated,
        }
    }

    fn summary(&self) -> String {
        let Self { cpu, cores, memory, kernel, emulated } = self;
        let mode = if *emulated {
            "EMULATED, except for the native scenario and rclone"
        } else {
            "hardware virtualization"
        };
        format!("{cpu}, {cores} cores, {} GiB, Linux {kernel}; {mode}", memory >> 30)
    }
}

impl Row {
    /// What it has in common with the rows that it is compared to.
    fn group(&self) -> (Scenario, &str) {
        match self.scenario {
            Scenario::File => (Scenario::Warm, &self.case),
            Scenario::Cold => (Scenario::Cold, self.case.trim_end_matches(RECOMMENDED_KERNEL)),
            scenario if self.case.ends_with(FIRST_TIME) => (scenario, FIRST_TIME),
            Scenario::Size | Scenario::Snapshot | Scenario::Fork | Scenario::Resume | Scenario::Resave => {
                (self.scenario, "")
            }
            Scenario::Stored => (Scenario::Stored, self.case.split(',').next().unwrap_or_default()),
            scenario => (scenario, &self.case),
        }
    }
}

impl Report {
    pub(crate) fn new(machine: Machine, plan: &Plan, rows: Vec<Row>, omissions: Vec<String>) -> Self {
        Self { machine, plan: plan.clone(), rows, omissions }
    }

    /// Everything, with the raw samples.
    pub fn json(&self) -> Value {
        let result = |row: &Row| {
            let mut result = json!(row);
            for percent in [50, 95, 99] {
                result[format!("p{percent}")] = json!(row.percentile(percent));
            }
            result["parts"] = json!(row.parts());
            result["counters"] = json!(row.counters());
            result
        };
        json!({
            "machine": self.machine,
            "plan": self.plan,
            "results": self.rows.iter().map(result).collect::<Vec<_>>(),
            "targets": targets::ratios(&self.rows),
            "share_targets": targets::shares(&self.rows),
            "hardware_targets": targets::times(&self.rows, self.machine.emulated),
            "omitted": self.omissions,
        })
    }

    /// The summary, for a person.
    pub fn table(&self) -> io::Result<String> {
        let mut table = TabWriter::new(Vec::new());
        writeln!(table, "{}\n", self.machine.summary())?;
        writeln!(
            table,
            "SCENARIO\tCASE\tSUBJECT\tUNIT\tP50\tP95\tP99\tEXITS\tFAULTS\tPAGED\tCOPIED\tMEDIAN PARTS"
        )?;
        for row in &self.rows {
            let [p50, p95, p99] = [50, 95, 99].map(|percent| figure(row.percentile(percent)));
            let counters = row.counters().map_or("-\t-\t-\t-".into(), |counts| {
                let Counts { exits, page_faults, pager_faults, bytes_copied } = counts;
                let copied = figure(bytes_copied as f64 / f64::from(1 << 20));
                format!("{exits}\t{page_faults}\t{pager_faults}\t{copied} MiB")
            });
            let parts: Vec<_> =
                row.parts().iter().map(|(name, value)| format!("{name} {}", figure(*value))).collect();
            let labels =
                [row.scenario.name(), printable(&row.case), word(row.subject), word(row.unit)].join("\t");
            writeln!(table, "{labels}\t{p50}\t{p95}\t{p99}\t{counters}\t{}", parts.join(", "))?;
        }
        writeln!(table, "\nTARGET\tVALUE\tLIMIT\tRESULT")?;
        let times = targets::times(&self.rows, self.machine.emulated);
        let targets = targets::ratios(&self.rows).into_iter().chain(targets::shares(&self.rows)).chain(times);
        for Target { name, value, limit, result } in targets {
            writeln!(table, "{name}\t{}\t{limit}\t{result}", value.map_or("-".into(), figure))?;
        }
        for omission in &self.omissions {
            writeln!(table, "\nLeft out: {omission}")?;
        }
        let table = table.into_inner().map_err(|_| io::ErrorKind::OutOfMemory)?;
        Ok(String::from_utf8_lossy(&table).lines().map(str::trim_end).collect::<Vec<_>>().join("\n"))
    }
}

/// About three digits.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].into_iter().filter(|bound| value.abs() < *bound).count();
    format!("{value:.decimals$}")
}

/// How JSON spells a variant.
fn word(variant: impl Serialize) -> String {
    json!(variant).as_str().unwrap_or_default().to_owned()
}
