//! What `--report` writes.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::json;
use thawbox_sandbox::Reason;
use thawbox_supervisor::{StartReport, Supervisor};

use crate::attach::Outcome;
use crate::{FAILURE, status_of};

pub struct Report {
    file: Option<(File, PathBuf)>,
    began: Instant,
    /// The id of the sandbox of `run`, and how it was started.
    start: Option<(String, StartReport)>,
    /// How long it took until the command was known to run.
    launched: Option<Duration>,
}

impl Report {
    /// Creates the file at once, so that a bad path is found before the work is done, and no old report stays.
    pub fn begin(path: Option<&Path>) -> anyhow::Result<Self> {
        let create = |path: &Path| {
            let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
            anyhow::Ok((file, path.to_owned()))
        };
        Ok(Self { file: path.map(create).transpose()?, began: Instant::now(), start: None, launched: None })
    }

    pub fn note_launch(&mut self, supervisor: Option<&Supervisor>) {
        self.start = supervisor.map(|supervisor| (supervisor.id().into(), supervisor.start_report.clone()));
        self.launched = Some(self.began.elapsed());
    }

    /// Writes the report, and returns the exit status.
    pub fn finish(self, outcome: anyhow::Result<Outcome>) -> anyhow::Result<u8> {
        let (code, reason) = match &outcome {
            Ok(Outcome::Exited(exit)) => (exit.code, Some(exit.reason)),
            Ok(Outcome::Left(status)) => (*status, None),
            Err(error) => match status_of(error) {
                FAILURE => (FAILURE, None),
                124 => (124, Some(Reason::Timeout)),
                code => (code, Some(Reason::Exited)),
            },
        };
        if let Some((file, path)) = &self.file {
            let mut report = self.timings();
            report["exit_code"] = json!(code);
            report["reason"] = json!(reason);
            if let Err(error) = &outcome {
                report["error"] = json!(format!("{error:#}"));
            }
            let text = thawbox_audit::json::to_pretty(&report)? + "\n";
            (&*file)
                .write_all(text.as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        outcome.map(|_| code)
    }

    fn timings(&self) -> serde_json::Value {
        let milliseconds = |time: Duration| json!(time.as_micros() as f64 / 1000.0);
        let total = self.began.elapsed();
        let mut before_launch = Duration::ZERO;
        let mut report = json!({ "phases_ms": { "total": milliseconds(total) } });
        if let Some((id, start)) = &self.start {
            report["sandbox"] = json!(id);
            report["start"] = json!(if start.cold { "cold" } else { "warm" });
            report["memory_backend"] = json!(start.memory_backend);
            report["accel"] = json!(start.accel);
            report["phases_ms"]["prepare"] = milliseconds(start.prepare);
            report["phases_ms"]["machine"] = milliseconds(start.machine);
            before_launch = start.prepare + start.machine;
        }
        if let Some(launched) = self.launched {
            report["phases_ms"]["launch"] = milliseconds(launched.saturating_sub(before_launch));
            report["phases_ms"]["command"] = milliseconds(total.saturating_sub(launched));
        }
        report
    }
}
