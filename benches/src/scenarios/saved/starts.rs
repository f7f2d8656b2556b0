//! Starts from the snapshot, and the same requests in a sandbox that is already running.

use tokio::sync::OnceCell;

use super::Saved;
use crate::report::{Subject, Unit};
use crate::rounds::Rounds;
use crate::scenarios::starts::time_starts;
use crate::scenarios::time_command;
use crate::{Error, Row, Scenario};

/// The row of a request in a sandbox that has served it before.
pub fn live_case(request: &str) -> String {
    format!("{request}, live")
}

impl Saved<'_> {
    pub(super) async fn starts(&self) -> Result<Vec<Row>, Error> {
        let Self { host, workload, .. } = self;
        // It starts in its turn, so that the snapshot's very first start is one that is timed.
        let live = &OnceCell::new();
        let mut rounds = Rounds::default();
        self.add_default_start(&mut rounds, Scenario::Snapshot);
        for case in workload.cases() {
            rounds.add_learning((Scenario::Snapshot, Subject::Thawbox, &case.name), || async {
                time_starts(host, &workload.config, &case.argv(), 1).await
            });
        }
        for request in &workload.requests {
            let row = (Scenario::Snapshot, Subject::Thawbox, &*live_case(&request.name));
            rounds.add(row, Unit::Milliseconds, move || async move {
                let sandbox = live.get_or_try_init(|| host.start(&workload.config)).await?;
                time_command(sandbox, &request.argv()).await
            });
        }
        let rows = rounds.run(self.plan.runs, &*host.as_ref().progress).await?;
        if let Some(sandbox) = live.get() {
            sandbox.remove().await?;
        }
        Ok(rows)
    }
}
