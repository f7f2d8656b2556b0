//! Forks and resumes of a sandbox that has started from the snapshot and served a request.

use std::time::Instant;

use futures_util::future::try_join_all;
use thawbox_sandbox::Sandbox;

use super::Saved;
use crate::plan::{ECHO, owned};
use crate::report::{Counts, Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::scenarios::{counts_of, last_hold, run_in};
use crate::{Error, Row, Scenario};

/// The row of a fork into `count` copies.
pub fn case(count: usize) -> String {
    format!("into {count}")
}

impl Saved<'_> {
    pub(super) async fn forks_and_resumes(&self) -> Result<Vec<Row>, Error> {
        let mut rows = Vec::new();
        for scenario in [Scenario::Fork, Scenario::Resume].into_iter().filter(|one| self.plan.wants(*one)) {
            let mut rounds = Rounds::default();
            self.add_default_start(&mut rounds, scenario);
            if scenario == Scenario::Fork {
                rounds.add_learning((scenario, Subject::Thawbox, &case(1)), || self.time_fork(1));
                let many = self.plan.forks;
                rounds.add((scenario, Subject::Thawbox, &case(many)), Unit::Milliseconds, move || {
                    self.time_fork(many)
                });
            } else {
                rounds.add_learning((scenario, Subject::Thawbox, "resume"), || self.time_resume());
            }
            rows.extend(rounds.run(self.plan.runs, &*self.host.as_ref().progress).await?);
        }
        Ok(rows)
    }

    async fn used_sandbox(&self) -> Result<Sandbox, Error> {
        let sandbox = self.host.create(&self.workload.config).await?;
        run_in(&sandbox, &self.workload.lightest_request().argv()).await?;
        Ok(sandbox)
    }

    /// Until the last copy has answered. The counts are the copies' together.
    async fn time_fork(&self, count: usize) -> Result<[Sample; 1], Error> {
        let echo = owned(ECHO);
        let original = self.used_sandbox().await?;
        let began = Instant::now();
        let forks = self.host.fork(&original, count, false).await?;
        let forked = began.elapsed();
        let outputs = try_join_all(forks.iter().map(|fork| run_in(fork, &echo))).await?;
        let total = outputs.into_iter().fold(began, Instant::max) - began;

        let phases = [("fork", forked), ("command", total - forked), ("held", last_hold(&original).await?)];
        let mut counts = Counts::default();
        for fork in forks {
            counts = counts + counts_of(&fork).await?;
            fork.remove().await?;
        }
        original.remove().await?;
        Ok([Sample::time(total, &phases).with(counts)])
    }

    async fn time_resume(&self) -> Result<[Sample; 1], Error> {
        let original = self.used_sandbox().await?;
        original.pause().await?;
        let began = Instant::now();
        let sandbox = self.host.resume(original.id()).await?;
        let resumed = began.elapsed();
        let total = run_in(&sandbox, &owned(ECHO)).await? - began;
        let counts = counts_of(&sandbox).await?;
        sandbox.remove().await?;
        Ok([Sample::time(total, &[("resume", resumed), ("command", total - resumed)]).with(counts)])
    }
}
