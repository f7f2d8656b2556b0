//! What a user's own snapshot costs, against thawbox's default start.
//!
//! The supervisors run on this machine even under emulation, as they do for users.

mod copies;
mod forks;
mod resave;
mod starts;

use thawbox_sandbox::{Config, Host};

use super::{remove_all, remove_snapshots, scratch_host, with_lease};
use crate::plan::{ECHO, owned};
use crate::report::{Subject, Unit};
use crate::rounds::Rounds;
use crate::workload::{TENANT, Workload};
use crate::{Error, Plan, Row, Scenario};

/// The row of a start from the image's base snapshot, to the first output of `echo`.
pub const DEFAULT_START: &str = "default start";
pub use forks::case as fork_case;
pub use resave::{case as resave_case, sizes as resave_sizes};
pub use starts::live_case;

struct Saved<'a> {
    /// It has a home folder of its own.
    host: &'a Host,
    plan: &'a Plan,
    /// Starts from the image.
    config: &'a Config,
    workload: Workload,
}

pub async fn measure(users: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let mut config = with_lease(&plan.local_config());
    if plan.from.is_some() {
        config.tenant = Some(TENANT.into());
    }
    let mut rows = Vec::new();
    if plan.wants_any(&Scenario::FROM_SNAPSHOT) {
        let (_folder, host) = scratch_host(users, &config).await?;
        let measured = measure_snapshot(users, &host, &config, plan).await;
        remove_all(&host).await?;
        // Removing a copy would also take the original's pages out of the host's memory.
        if plan.from.is_none() {
            remove_snapshots(&host).await?;
        }
        rows = measured?;
    }
    if plan.wants(Scenario::Resave) {
        let (_folder, host) = scratch_host(users, &config).await?;
        let measured = resave::measure(&host, &config, plan).await;
        remove_snapshots(&host).await?;
        rows.extend(measured?);
    }
    Ok(rows)
}

async fn measure_snapshot(
    users: &Host,
    host: &Host,
    config: &Config,
    plan: &Plan,
) -> Result<Vec<Row>, Error> {
    // The emulated host's own start, and a tenant's copy of the image, are no part of a snapshot's first start.
    host.start(config).await?.remove().await?;
    let workload = match &plan.from {
        Some(name) => Workload::copy(users, name, host, config, plan).await?,
        None => Workload::build(host, config, plan).await?,
    };
    let saved = Saved { host, plan, config, workload };
    let mut rows = Vec::new();
    if plan.wants(Scenario::Snapshot) {
        rows.extend(saved.starts().await?);
    }
    rows.extend(saved.forks_and_resumes().await?);
    if plan.wants(Scenario::Copies) {
        rows.push(saved.copies().await?);
    }
    Ok(rows)
}

impl Saved<'_> {
    /// Adds what the rows of `scenario` are compared with.
    fn add_default_start<'a>(&'a self, rounds: &mut Rounds<'a>, scenario: Scenario) {
        rounds.add((scenario, Subject::Thawbox, DEFAULT_START), Unit::Milliseconds, || async {
            super::starts::time_starts(self.host, self.config, &owned(ECHO), 1).await
        });
    }
}
