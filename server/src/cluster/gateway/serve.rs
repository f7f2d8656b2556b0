//! Answers the requests that have reached their server, and the other servers' calls.

use std::net::SocketAddr;

use axum::body::to_bytes;
use axum::extract::Request;
use axum::http::Method;
use axum::response::Response;
use serde_json::{Value, json};
use thawbox_vmm_client::spawn_blocking;

use super::subject::Subject;
use crate::cluster::claims::{self, ClaimKey};
use crate::cluster::peers::Call;
use crate::error::{ApiError, Reroute};
use crate::http::{Caller, SkipDrain, body};
use crate::json::Json;
use crate::sandboxes::delivery::deliver_here;
use crate::sandboxes::record::Key;

use super::{Gateway, Here};

const MAX_CALL_BYTES: usize = 16 << 20;

impl Gateway {
    /// Answers a request on this server, which takes over its subject if that has no owner.
    pub(super) async fn serve(
        &self,
        subject: &Subject,
        request: Request,
        client: SocketAddr,
        here: &Here<'_>,
    ) -> Result<Response, ApiError> {
        match subject {
            Subject::Guest(id) => self.serve_sandbox(id, true, request, client, here).await,
            Subject::Sandbox { id, .. } => self.serve_sandbox(id, false, request, client, here).await,
            Subject::Claimed(key) => {
                let ends_session =
                    matches!(key.key, Some(Key::Session(_))) && request.method() == Method::DELETE;
                let response = self.serve_claimed(key, request, client, here).await?;
                if ends_session && response.status().is_success() {
                    claims::forget(&self.context, &key.name(&self.context)).await?;
                }
                Ok(response)
            }
            _ => Ok(here(request, client).await),
        }
    }

    async fn serve_sandbox(
        &self,
        id: &str,
        is_for_guest: bool,
        request: Request,
        client: SocketAddr,
        here: &Here<'_>,
    ) -> Result<Response, ApiError> {
        let Some((owned, mut pass)) = self.transfers.enter(id).await? else {
            return Ok(here(request, client).await);
        };
        let response = here(request, client).await;
        if response.extensions().get() == Some(&Reroute::Declined) {
            drop(pass);
            self.transfers.decline(owned).await;
            return Ok(response);
        }
        // One that has shown no token has no caller.
        if is_for_guest && response.extensions().get::<Caller>().is_some() {
            pass.count_as_use();
        }
        Ok(if response.extensions().get::<SkipDrain>().is_some() {
            response
        } else {
            body::holding(response, pass)
        })
    }

    async fn serve_claimed(
        &self,
        key: &ClaimKey,
        request: Request,
        client: SocketAddr,
        here: &Here<'_>,
    ) -> Result<Response, ApiError> {
        let context = &*self.context;
        let name = key.name(context);
        let is_here = |claim: &claims::Claim| match &claim.spec.sandbox {
            Some(id) => {
                claim.spec.lost_at.is_none()
                    && self.transfers.owned.get(id).is_some()
                    && context.sandboxes.get(id).is_some()
            }
            None => key.key.is_none() && context.is_own(&claim.spec.server),
        };
        let claim = match context.claims.get(&name).filter(is_here) {
            Some(claim) => Some(claim),
            None => context.claims.fetch(&name).await?,
        };
        if let Some(claim) = &claim
            && let Some(id) = claims::sandbox_of(context, claim, is_here(claim)).await?
        {
            return self.serve_sandbox(&id, false, request, client, here).await;
        }
        // A look at a session that has never been is no reason to store it.
        let is_look =
            claim.is_none() && key.key.is_some() && ![Method::PUT, Method::POST].contains(request.method());
        if !is_look
            && self.context.is_draining()
            && !claim.as_ref().is_some_and(|claim| context.is_own(&claim.spec.server))
        {
            return Err(ApiError::draining());
        }
        let claim = if is_look { None } else { Some(key.take(context, claim).await?) };
        key.recall_loss(context, claim.as_ref())?;
        let mut response = here(request, client).await;
        match claim.filter(|_| response.extensions().get() == Some(&Reroute::Declined)) {
            // A build can only run where it was created.
            Some(_) if key.key.is_none() => drop(response.extensions_mut().remove::<Reroute>()),
            Some(_) => {
                if let Some(claim) =
                    context.claims.get(&name).filter(|claim| context.is_own(&claim.spec.server))
                    && claims::sandbox_of(context, &claim, false).await?.is_none()
                {
                    claims::give_up(context, &claim).await?;
                }
            }
            None => {}
        }
        Ok(response)
    }

    pub(super) async fn answer_call(&self, request: Request) -> Result<Json<Value>, ApiError> {
        let json = to_bytes(request.into_body(), MAX_CALL_BYTES)
            .await
            .map_err(|_| body::too_large(MAX_CALL_BYTES))?;
        let call = serde_json::from_slice(&json).map_err(|_| ApiError::unsupported("that call"))?;
        let context = self.context.clone();
        Ok(Json(match call {
            Call::RecentChanges => {
                json!((context.sandboxes.recent_changes(), context.claims.recent_changes()))
            }
            Call::FilesInUse => {
                json!(spawn_blocking(move || crate::cluster::garbage::files_in_use(&context)).await?)
            }
            Call::Templates(changes) => {
                context.templates.apply(changes);
                let catalog = self.catalog.clone();
                tokio::spawn(async move { catalog.pull().await })
                    .await
                    .map_err(|panic| ApiError::logged(&panic))??;
                Value::Null
            }
            Call::Records(changes, tenant) => {
                context.records.apply(changes);
                if let Some(tenant) = tenant {
                    deliver_here(&self.server.sandboxes.tracker, &tenant).await?;
                }
                Value::Null
            }
            Call::Resume(id) => {
                let transfers = self.transfers.clone();
                let resuming = tokio::spawn(async move { transfers.resume_here(&id).await });
                json!(resuming.await.map_err(|panic| ApiError::logged(&panic))??)
            }
        }))
    }
}
