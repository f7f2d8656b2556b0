//! The host's memory for each further copy of the snapshot that has served its heaviest request.

use thawbox_client::Agent;
use thawbox_guest_protocol::agent::AttachMode;
use thawbox_sandbox::{Accel, Command, Sandbox};

use super::Saved;
use crate::rounds::LEARNING_ROUNDS;
use crate::scenarios::finish;
use crate::scenarios::memory::{IDLE_TIME, TOTALS, Usage};
use crate::{Error, Row, Scenario};

const FURTHER_COPIES: usize = 4;

impl Saved<'_> {
    pub(super) async fn copies(&self) -> Result<Row, Error> {
        (self.host.as_ref().progress)("measuring copies");
        if !self.plan.wants(Scenario::Snapshot) {
            for _ in 0..LEARNING_ROUNDS {
                self.start_copy().await?.remove().await?;
            }
        }
        let mut copies = vec![self.start_copy().await?];
        let before = self.usage_when_idle().await?;
        for _ in 0..FURTHER_COPIES {
            copies.push(self.start_copy().await?);
        }
        let after = self.usage_when_idle().await?;
        for copy in copies {
            copy.remove().await?;
        }
        let case = format!("{}, each further copy", self.workload.heaviest_request().name);
        Ok(after.rise_per_sandbox(&before, FURTHER_COPIES, Scenario::Copies, &case))
    }

    async fn start_copy(&self) -> Result<Sandbox, Error> {
        let argv = &self.workload.heaviest_request().argv();
        let (sandbox, process) = self.host.run(&self.workload.config, &Command::new(argv)).await?;
        finish(process, argv).await.map(|()| sandbox)
    }

    /// Of the host that the monitors run on.
    async fn usage_when_idle(&self) -> Result<Usage, Error> {
        tokio::time::sleep(IDLE_TIME).await;
        if self.config.accel != Some(Accel::Emulated) {
            return Usage::read(&[]);
        }
        let agent = Agent::of_emulated_host(self.host.as_ref(), true);
        let cat = Command::new(["cat"].into_iter().chain(TOTALS));
        let output = agent.exec(&cat, AttachMode::Owned).await?.output().await?;
        match output.exit.code {
            0 => Ok(Usage::parse(&String::from_utf8_lossy(&output.stdout), "")),
            code => Err(Error::Command("cat".into(), code)),
        }
    }
}
