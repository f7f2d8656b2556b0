//! The requests that several servers answer together.

use std::collections::HashSet;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use super::{Gateway, Here, Journey};
use crate::cluster::context::Peer;
use crate::http::body::{self, MAX_JSON, Query};
use crate::http::proxy::Exchange;
use crate::json::Json;

impl Gateway {
    /// Each server that has some of the sandboxes answers for those.
    pub(super) async fn gather_measurements(&self, journey: &Journey<'_>, here: &Here<'_>) -> Response {
        let ids = Query::of(journey.request.head.uri.query()).take("sandbox_ids").unwrap_or_default();
        let owners: HashSet<_> =
            ids.split(',').filter_map(|id| self.context.sandboxes.get(id)?.spec.server.clone()).collect();
        let mut servers = self.context.others();
        servers.retain(|server| owners.contains(&server.name));
        let merge = |answers: Vec<(String, Value)>| {
            let parts = answers.iter().filter_map(|(_, answer)| answer["sandboxes"].as_object().cloned());
            json!({ "sandboxes": Map::from_iter(parts.flatten()) })
        };
        self.gather(journey, here, &servers, merge).await
    }

    pub(super) async fn gather_pools(&self, journey: &Journey<'_>, here: &Here<'_>) -> Response {
        let merge = |mut answers: Vec<(String, Value)>| {
            answers.sort_by(|left, right| left.0.cmp(&right.0));
            let mut pools = Vec::new();
            for (pod, mut answer) in answers {
                for pool in answer["pools"].as_array_mut().into_iter().flatten() {
                    pool["server"] = json!(pod);
                    pools.push(pool.take());
                }
            }
            json!({ "pools": pools })
        };
        self.gather(journey, here, &self.context.others(), merge).await
    }

    /// Asks this server and then `others`. `merge` gets each answer with its pod's name, except for those that fail.
    async fn gather(
        &self,
        journey: &Journey<'_>,
        here: &Here<'_>,
        others: &[Peer],
        merge: impl FnOnce(Vec<(String, Value)>) -> Value,
    ) -> Response {
        let request = || Request::from_parts(journey.request.head.clone(), Body::empty());
        let own = here(request(), journey.client).await;
        if !own.status().is_success() {
            return own;
        }
        let parse = async |body| serde_json::from_slice::<Value>(&to_bytes(body, MAX_JSON).await.ok()?).ok();
        let ask = async |server: &Peer| {
            let mut request = request();
            drop(Exchange::begin(&mut request, journey.socket.clone()));
            let response =
                timeout(body::TIMEOUT, self.context.peers.forward(server, request, journey.client)).await;
            let answer = parse(Body::new(response.ok()?.ok()?.into_body())).await?;
            Some((server.spec.pod.clone(), answer)).filter(|(_, answer)| answer.is_object())
        };
        let (head, own) = own.into_parts();
        let mut answers = Vec::from_iter(join_all(others.iter().map(ask)).await.into_iter().flatten());
        answers.extend(parse(own).await.map(|answer| (self.context.own.pod.clone(), answer)));
        (head.extensions, Json(merge(answers))).into_response()
    }
}
