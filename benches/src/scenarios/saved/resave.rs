//! A save of 1 MiB of changes, with little and with much memory in use.

use std::cell::Cell;

use thawbox_sandbox::{Config, Host, Size};

use crate::plan::owned;
use crate::report::{Subject, Unit};
use crate::rounds::Rounds;
use crate::scenarios::{run_in, time_save};
use crate::workload::{CHANGE, start_server};
use crate::{Error, Plan, Row, Scenario};

/// What the two sandboxes hold, given what the larger one does.
pub fn sizes(resident: Size) -> [Size; 2] {
    [Size(resident.0 / 16), resident]
}

pub fn case(resident: Size) -> String {
    format!("1 MiB changed, {resident} resident")
}

pub async fn measure(host: &Host, config: &Config, plan: &Plan) -> Result<Vec<Row>, Error> {
    let progress = &*host.as_ref().progress;
    progress(&format!("saving a sandbox that holds {}", plan.resident));
    // Each save has a new name, since replacing a snapshot also frees the old one's files.
    let saves = Cell::new(0);
    let new_name = &|| format!("save-{}", saves.replace(saves.get() + 1));
    let mut sandboxes = Vec::new();
    for size in sizes(plan.resident) {
        let sandbox = start_server(host, config, size).await?;
        host.save(&sandbox, &new_name(), false).await?;
        sandboxes.push((size, sandbox));
    }

    let mut rounds = Rounds::default();
    for (size, sandbox) in &sandboxes {
        rounds.add(
            (Scenario::Resave, Subject::Thawbox, &case(*size)),
            Unit::Milliseconds,
            move || async move {
                run_in(sandbox, &owned(CHANGE)).await?;
                time_save(host, sandbox, &new_name()).await
            },
        );
    }
    let rows = rounds.run(plan.runs, progress).await?;
    for (_, sandbox) in sandboxes {
        sandbox.remove().await?;
    }
    Ok(rows)
}
