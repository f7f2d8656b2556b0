//! Takes samples of several things in turn, so that whatever disturbs the machine disturbs them all.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

use crate::report::{Row, Sample, Subject, Unit};
use crate::{Error, Scenario};

/// Lets the kernel finish what the last sample left to its workers.
const SETTLING_TIME: Duration = Duration::from_millis(30);

type Take<'a> = Box<dyn Fn() -> LocalBoxFuture<'a, Result<Vec<Sample>, Error>> + 'a>;

/// Things that are measured side by side.
#[derive(Default)]
pub struct Rounds<'a>(Vec<(Row, Take<'a>)>);

impl<'a> Rounds<'a> {
    /// Adds something of which `take` yields samples.
    pub fn add<F, Samples>(
        &mut self,
        (scenario, subject, case): (Scenario, Subject, &str),
        unit: Unit,
        take: impl Fn() -> F + 'a,
    ) where
        F: Future<Output = Result<Samples, Error>> + 'a,
        Samples: Into<Vec<Sample>>,
    {
        let boxed = move || -> LocalBoxFuture<'a, _> {
            let taking = take();
            Box::pin(async { taking.await.map(Into::into) })
        };
        self.0.push((Row::new(scenario, subject, case, unit), Box::new(boxed)));
    }

    /// Runs one round to warm up, and then `runs` that count. Each starts one place further along.
    pub async fn run(mut self, runs: usize, progress: &dyn Fn(&str)) -> Result<Vec<Row>, Error> {
        let names: BTreeMap<_, _> =
            self.0.iter().map(|(row, _)| (row.scenario, row.scenario.name())).collect();
        if !names.is_empty() {
            progress(&format!("measuring {}", names.into_values().collect::<Vec<_>>().join(", ")));
        }
        let count = self.0.len();
        for round in 0..=runs {
            for index in (0..count).map(|turn| (turn + round) % count) {
                let (row, take) = &mut self.0[index];
                tokio::time::sleep(SETTLING_TIME).await;
                let samples = take().await?;
                if round > 0 {
                    row.samples.extend(samples);
                }
            }
        }
        Ok(self.0.into_iter().map(|(row, _)| row).collect())
    }
}
