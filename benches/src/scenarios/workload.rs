//! Starts from the built-in workload's snapshot, beside Firecracker's restores of the same workload.

use super::Bench;
use super::starts::time_starts;
use crate::report::{Subject, Unit};
use crate::rounds::Rounds;
use crate::workload::Workload;
use crate::{Error, Row, Scenario};

impl Bench<'_> {
    pub(super) async fn workload_starts(&self, workload: &Workload) -> Result<Vec<Row>, Error> {
        let mut rounds = Rounds::default();
        for case in workload.cases() {
            rounds.add_learning((Scenario::Workload, Subject::Thawbox, &case.name), || async {
                time_starts(&self.host, &workload.config, &case.argv(), 1).await
            });
            let Some(snapshot) = &self.peer_snapshots.workload else { continue };
            for &pages in &self.peer_pages {
                rounds.add(
                    (Scenario::Workload, pages.subject(), &case.name),
                    Unit::Milliseconds,
                    move || async move { snapshot.time_restores(pages, &case.argv(), 1).await },
                );
            }
        }
        let mut rows = rounds.run(self.plan.runs, &*self.launcher.progress).await?;
        // The command that thawbox has not rehearsed leads the table and the chart.
        rows.sort_by_key(|row| row.case != workload.commands[1].name);
        Ok(rows)
    }
}
