//! The measurements of sandboxes on several servers.

use std::collections::HashSet;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use crate::error::ApiError;
use crate::http::body::{self, MAX_JSON, Query};
use crate::http::proxy::Exchange;
use crate::json::Json;

use super::{Gateway, Here, Journey};

impl Gateway {
    /// Each server that has some of the sandboxes answers for those.
    pub(super) async fn gather_measurements(
        &self,
        journey: &Journey<'_>,
        here: &Here<'_>,
    ) -> Result<Response, ApiError> {
        let head = &journey.request.head;
        let request = || Request::from_parts(head.clone(), Body::empty());
        let own = here(request(), journey.client).await;
        if !own.status().is_success() {
            return Ok(own);
        }
        let ids = Query::of(head.uri.query()).take("sandbox_ids").unwrap_or_default();
        let owners: HashSet<_> =
            ids.split(',').filter_map(|id| self.context.sandboxes.get(id)?.spec.server.clone()).collect();
        let mut servers = self.context.others();
        servers.retain(|server| owners.contains(&server.name));
        let ask = async |server| {
            let mut request = request();
            drop(Exchange::begin(&mut request, journey.socket.clone()));
            let response =
                timeout(body::TIMEOUT, self.context.peers.forward(server, request, journey.client)).await;
            Some(Body::new(response.ok()?.ok()?.into_body()))
        };
        let (head, own) = own.into_parts();
        let mut all = Map::new();
        for body in join_all(servers.iter().map(ask)).await.into_iter().flatten().chain([own]) {
            let answer = to_bytes(body, MAX_JSON)
                .await
                .ok()
                .and_then(|json| serde_json::from_slice::<Value>(&json).ok());
            all.extend(
                answer.and_then(|answer| answer["sandboxes"].as_object().cloned()).unwrap_or_default(),
            );
        }
        Ok((head.extensions, Json(json!({ "sandboxes": all }))).into_response())
    }
}
