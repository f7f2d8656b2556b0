//! `stats`: what sandboxes take of the host.

use thawbox_sandbox::{Error, Host, State, Stats};
use tokio::task::JoinSet;

use crate::args::Format;
use crate::listings;

pub async fn stats(host: &Host, ids: Vec<String>, format: Format) -> anyhow::Result<()> {
    let is_for_all = ids.is_empty();
    let ids = if is_for_all {
        host.list()
            .await?
            .into_iter()
            .filter(|found| found.state == State::Running)
            .map(|found| found.id)
            .collect()
    } else {
        ids
    };
    let measure = |(position, id): (usize, String)| {
        let host = host.clone();
        async move { (position, async { host.open(&id).await?.stats().await }.await) }
    };
    let mut measured = ids.into_iter().enumerate().map(measure).collect::<JoinSet<_>>().join_all().await;
    measured.sort_by_key(|(position, _)| *position);
    // One that nobody named may have gone meanwhile.
    let kept = measured.into_iter().map(|(_, stats)| stats).filter(|stats| stats.is_ok() || !is_for_all);
    listings::stats(&kept.collect::<Result<Vec<Stats>, Error>>()?, format)
}
