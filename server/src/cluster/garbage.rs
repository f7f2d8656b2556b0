//! Collects what nothing needs from the cluster's store. It falls to one server at a time.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use thawbox_cluster::{Collector, Error};
use thawbox_vmm_client::spawn_blocking;

use super::context::Context;
use super::peers::Call;

/// Listing the audit logs takes long, so it is done only at every so many collections: daily, by default.
const COLLECTIONS_PER_PRUNING: u64 = 144;
const PEER_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn run(context: Arc<Context>) -> Infallible {
    let mut collector = Collector::default();
    let mut collections = 0;
    loop {
        tokio::time::sleep(context.settings.collect_interval.0).await;
        if !context.membership.chores()("collector") {
            collector = Collector::default();
            continue;
        }
        let began = Instant::now();
        match collect(&context, &mut collector, collections % COLLECTIONS_PER_PRUNING == 0).await {
            Ok(0) => {}
            Ok(objects) => tracing::info!(objects, ms = began.elapsed().as_millis() as u64, "collected"),
            Err(error) => {
                tracing::warn!(%error, "not_collected");
                continue;
            }
        }
        context.count("collection");
        collections += 1;
    }
}

type AnyError = Box<dyn std::error::Error + Send + Sync>;

async fn collect(
    context: &Arc<Context>,
    collector: &mut Collector,
    prunes_logs: bool,
) -> Result<usize, AnyError> {
    let deleted = collector.collect(&context.store, needed(context)).await?;
    if prunes_logs {
        let context = context.clone();
        let prune = move || {
            context.store.abort_orphans();
            context.audit.prune(|id| context.sandboxes.get(id).is_some())
        };
        spawn_blocking(prune).await?;
    }
    Ok(deleted)
}

/// It fails unless every server that counts as alive has answered.
async fn needed(context: &Arc<Context>) -> Result<HashSet<String>, AnyError> {
    // One that leaves has put all that it needs in objects first.
    let servers = context.membership.servers.list().await?;
    let mut needed = HashSet::new();
    for sandbox in context.sandboxes.list().await? {
        let spec = &sandbox.spec;
        needed.extend(spec.objects.iter().chain(&spec.bundle).chain(&spec.metadata).cloned());
    }
    for template in context.templates.list().await? {
        needed.extend(template.spec.objects.iter().chain([&template.spec.record]).cloned());
    }
    let reports = servers
        .iter()
        .map(|server| context.peers.call::<Vec<String>>(server, Call::FilesInUse, PEER_TIMEOUT));
    needed.extend(try_join_all(reports).await?.into_iter().flatten());
    Ok(needed)
}

/// This server's report. It blocks.
pub fn files_in_use(context: &Context) -> Result<Vec<String>, Error> {
    Ok(context.files.report(context.node.gc().referenced()?.as_ref()))
}
