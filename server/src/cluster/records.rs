//! Tenants' secrets and the names of their volumes, as objects in Kubernetes.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use futures_util::future::{BoxFuture, join_all};
use tokio::sync::watch;

use super::context::Context;
use super::peers::Call;
use crate::error::ApiError;
use crate::records::{Record, RecordStore};

/// A server that takes longer gets the change from its watch.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct ClusterRecords(pub Arc<Context>);

/// Waits until the running sandboxes of `tenant` on the other servers have the changes so far.
pub async fn deliver_secrets(context: &Context, tenant: &str) -> Result<(), ApiError> {
    if tell_others(context, Some(tenant)).await {
        return Ok(());
    }
    let message = "the change is stored, but a server or one of its sandboxes does not answer, and gets it once it does";
    Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, message))
}

/// Says whether all have answered.
async fn tell_others(context: &Context, tenant: Option<&str>) -> bool {
    let call = || Call::Records(context.records.recent_changes(), tenant.map(Into::into));
    let tell = async |peer| {
        context
            .peers
            .call::<()>(peer, call(), PEER_TIMEOUT)
            .await
            .inspect_err(|error| tracing::warn!(error, "failure"))
    };
    join_all(context.others().iter().map(tell)).await.iter().all(Result::is_ok)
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
                tell_others(&self.0, None).await;
            }
            Ok(is_replaced)
        })
    }

    fn subscribe(&self) -> watch::Receiver<()> {
        self.0.records.subscribe()
    }
}
