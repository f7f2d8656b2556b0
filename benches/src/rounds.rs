//! Takes samples of several things in turn, so that whatever disturbs the machine disturbs them all.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

use crate::report::{Row, Sample, Subject, Unit};
use crate::{Error, Scenario};

/// Lets the kernel finish what the last sample left to its workers.
const SETTLING_TIME: Duration = Duration::from_millis(30);
/// A snapshot learns a command's working set in three starts, and the fourth is the first to load it.
pub const LEARNING_ROUNDS: usize = 4;
/// Ends the case of a row that has only the first sample of another.
pub const FIRST_TIME: &str = ", first time";

type Take<'a> = Box<dyn Fn() -> LocalBoxFuture<'a, Result<Vec<Sample>, Error>> + 'a>;

/// Things that are measured side by side.
#[derive(Default)]
pub struct Rounds<'a>(Vec<Entry<'a>>);

struct Entry<'a> {
    row: Row,
    take: Take<'a>,
    /// For one that learns, the samples of the first round.
    first_time: Option<Row>,
}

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
        let row = Row::new(scenario, subject, case, unit);
        self.0.push(Entry { row, take: Box::new(boxed), first_time: None });
    }

    /// Adds a start from a snapshot that has yet to learn its working set. The first gets a row of its own.
    pub fn add_learning<F, Samples>(
        &mut self,
        (scenario, subject, case): (Scenario, Subject, &str),
        take: impl Fn() -> F + 'a,
    ) where
        F: Future<Output = Result<Samples, Error>> + 'a,
        Samples: Into<Vec<Sample>>,
    {
        self.add((scenario, subject, case), Unit::Milliseconds, take);
        self.0.last_mut().expect("it has just been added").first_time =
            Some(Row::new(scenario, subject, &format!("{case}{FIRST_TIME}"), Unit::Milliseconds));
    }

    /// Runs the rounds that warm up, and then `runs` that count. Each starts one place further along. What does not
    /// learn takes part in only the last that warms up.
    pub async fn run(mut self, runs: usize, progress: &dyn Fn(&str)) -> Result<Vec<Row>, Error> {
        let names: BTreeMap<_, _> =
            self.0.iter().map(|entry| (entry.row.scenario, entry.row.scenario.name())).collect();
        if !names.is_empty() {
            progress(&format!("measuring {}", names.into_values().collect::<Vec<_>>().join(", ")));
        }
        let count = self.0.len();
        let learns = self.0.iter().any(|entry| entry.first_time.is_some());
        let warmups = if learns { LEARNING_ROUNDS } else { 1 };
        for round in 0..warmups + runs {
            for index in (0..count).map(|turn| (turn + round) % count) {
                let Entry { row, take, first_time } = &mut self.0[index];
                if first_time.is_none() && round + 1 < warmups {
                    continue;
                }
                tokio::time::sleep(SETTLING_TIME).await;
                let samples = take().await?;
                if round >= warmups {
                    row.samples.extend(samples);
                } else if let Some(first_time) = first_time.as_mut().filter(|_| round == 0) {
                    first_time.samples = samples;
                }
            }
        }
        let first_times: Vec<_> = self.0.iter_mut().filter_map(|entry| entry.first_time.take()).collect();
        Ok(self.0.into_iter().map(|entry| entry.row).chain(first_times).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn starts_that_teach_a_snapshot_do_not_count_and_the_first_has_its_own_row() {
        let starts = Cell::new(0.0);
        let mut rounds = Rounds::default();
        rounds.add_learning((Scenario::Snapshot, Subject::Thawbox, "echo"), || async {
            starts.set(starts.get() + 1.0);
            Ok(vec![Sample { value: starts.get(), ..Sample::default() }])
        });
        let rows = rounds.run(2, &|_| {}).await.unwrap();
        let values = |row: &Row| row.samples.iter().map(|sample| sample.value).collect::<Vec<_>>();
        let rows: Vec<_> = rows.iter().map(|row| (row.case.as_str(), values(row))).collect();
        assert_eq!(rows, [("echo", vec![5.0, 6.0]), ("echo, first time", vec![1.0])]);
    }
}
