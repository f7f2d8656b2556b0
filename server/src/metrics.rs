//! The server's figures, for Prometheus. None names a tenant, since any of them may read these.

use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::log;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Label = [(&'static str, &'static str); 1];

pub struct Metrics {
    registry: Registry,
    requests: Family<[(&'static str, String); 2], Counter>,
    starts: Family<Label, Histogram, fn() -> Histogram>,
    stops: Family<Label, Counter>,
    sandboxes: Family<Label, Gauge>,
    connections: Family<Label, Gauge>,
    request_memory: Family<Label, Gauge>,
    refusals: Family<Label, Counter>,
    cluster_events: Family<Label, Counter>,
}

impl Metrics {
    pub fn new(capacity: usize) -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("thawbox"),
            requests: Family::default(),
            starts: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.5, 12))),
            stops: Family::default(),
            sandboxes: Family::default(),
            connections: Family::default(),
            request_memory: Family::default(),
            refusals: Family::default(),
            cluster_events: Family::default(),
        };
        let Self {
            registry,
            requests,
            starts,
            stops,
            sandboxes,
            connections,
            request_memory,
            refusals,
            cluster_events,
        } = &mut metrics;
        let limit = <Gauge>::default();
        limit.set(capacity as i64);
        registry.register("requests", "Requests that were answered", requests.clone());
        registry.register("start_seconds", "How long sandboxes took to start", starts.clone());
        registry.register("stops", "Sandboxes that stopped running", stops.clone());
        registry.register("sandboxes", "Sandboxes that exist", sandboxes.clone());
        registry.register("capacity", "The most sandboxes that may run", limit);
        registry.register("connections", "Connections that are open", connections.clone());
        registry.register("request_memory_bytes", "Memory that requests hold", request_memory.clone());
        registry.register("refusals", "Requests and connections that a limit refused", refusals.clone());
        registry.register(
            "cluster_events",
            "What the server has done as one of a cluster",
            cluster_events.clone(),
        );
        registry.register("log_lines_dropped", "Lines that are missing from the log", log::dropped_lines());
        metrics
    }

    pub fn connections(&self, caller: &'static str) -> Gauge {
        self.connections.get_or_create(&[("caller", caller)]).clone()
    }

    pub fn request_memory(&self, caller: &'static str) -> Gauge {
        self.request_memory.get_or_create(&[("caller", caller)]).clone()
    }

    pub fn refusals(&self, limit: &'static str) -> Counter {
        self.refusals.get_or_create(&[("limit", limit)]).clone()
    }

    pub fn note_request(&self, plane: &'static str, status: u16) {
        self.requests.get_or_create(&[("plane", plane.into()), ("code", status.to_string())]).inc();
    }

    pub fn note_start(&self, source: &'static str, time: Duration) {
        self.starts.get_or_create(&[("source", source)]).observe(time.as_secs_f64());
    }

    pub fn note_stop(&self, outcome: &'static str) {
        self.stops.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn cluster_events(&self, event: &'static str) -> Counter {
        self.cluster_events.get_or_create(&[("event", event)]).clone()
    }

    /// `census` is how many sandboxes are in each state.
    pub fn render(&self, census: [(&'static str, usize); 3]) -> String {
        for (state, count) in census {
            self.sandboxes.get_or_create(&[("state", state)]).set(count as i64);
        }
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}
