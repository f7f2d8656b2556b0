//! Tenants' secrets and the names of their volumes, as objects in Kubernetes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use tokio::sync::watch;

use super::context::Context;
use super::peers::Call;
use crate::error::ApiError;
use crate::records::{Record, RecordStore};

/// A server that takes longer gets the change from its watch.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct ClusterRecords(pub Arc<Context>);

impl ClusterRecords {
    async fn tell_others(&self) {
        let Context { peers, records, .. } = &*self.0;
        let tell =
            async |peer| peers.call::<()>(peer, Call::Records(records.recent_changes()), PEER_TIMEOUT).await;
        for error in join_all(self.0.others().iter().map(tell)).await.into_iter().filter_map(Result::err) {
            tracing::warn!(error, "failure");
        }
    }
}

impl RecordStore for ClusterRecords {
    fn name_of(&self, kind: &str, tenant: &str, name: &str) -> String {
        self.0.key.object_name(kind, &[tenant, name])
    }

    fn get(&self, name: &str) -> Option<Record> {
        self.0.records.get(name).map(|object| object.spec.clone())
    }

    fn list(&self, kind: &str, tenant: &str) -> Vec<(String, Record)> {
        let own = self.0.records.filter(|object| object.spec.kind == kind && object.spec.tenant == tenant);
        own.iter().map(|object| (object.name.clone(), object.spec.clone())).collect()
    }

    fn replace<'a>(
        &'a self,
        name: &'a str,
        old: Option<&'a Record>,
        new: Option<Record>,
    ) -> BoxFuture<'a, Result<bool, ApiError>> {
        Box::pin(async move {
            let records = &self.0.records;
            let is_replaced = match (records.get(name), new) {
                (known, _) if known.as_ref().map(|object| &object.spec) != old => false,
                (None, None) => true,
                (None, Some(new)) => records.create(name, new).await?.is_some(),
                (Some(known), Some(new)) => records.update(&known, new).await?.is_some(),
                (Some(known), None) => records.delete(&known).await?,
            };
            if is_replaced {
                self.tell_others().await;
            }
            Ok(is_replaced)
        })
    }

    fn subscribe(&self) -> watch::Receiver<()> {
        self.0.records.subscribe()
    }
}
