//! The server's figures, for Prometheus.

mod guests;
mod readings;

use std::time::Duration;

use guests::GuestMetrics;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
pub use readings::{PoolReading, Readings};

use crate::log;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

const PREFIX: &str = "thawbox";

type Label = [(&'static str, &'static str); 1];

pub struct Metrics {
    pub guests: GuestMetrics,
    registry: Registry,
    requests: Family<[(&'static str, String); 2], Counter>,
    starts: Family<Label, Histogram, fn() -> Histogram>,
    stops: Family<Label, Counter>,
    builds: Family<Label, Histogram, fn() -> Histogram>,
    connections: Family<Label, Gauge>,
    request_memory: Family<Label, Gauge>,
    refusals: Family<Label, Counter>,
    cluster_events: Family<Label, Counter>,
}

impl Metrics {
    pub fn new(capacity: usize) -> Self {
        let mut registry = Registry::with_prefix(PREFIX);
        let mut metrics = Self {
            guests: GuestMetrics::new(&mut registry),
            registry,
            requests: Family::default(),
            starts: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.5, 12))),
            stops: Family::default(),
            builds: Family::new_with_constructor(|| Histogram::new(exponential_buckets(5.0, 2.0, 10))),
            connections: Family::default(),
            request_memory: Family::default(),
            refusals: Family::default(),
            cluster_events: Family::default(),
        };
        let Self {
            guests: _,
            registry,
            requests,
            starts,
            stops,
            builds,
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
        registry.register("build_seconds", "How long builds of templates took", builds.clone());
        // A series that begins with its first event would not show that one as an increase.
        for outcome in ["removed", "paused", "crashed"] {
            drop(stops.get_or_create(&[("outcome", outcome)]));
        }
        for outcome in ["ready", "error"] {
            drop(builds.get_or_create(&[("outcome", outcome)]));
        }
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

    pub fn note_build(&self, outcome: &'static str, time: Duration) {
        self.builds.get_or_create(&[("outcome", outcome)]).observe(time.as_secs_f64());
    }

    pub fn cluster_events(&self, event: &'static str) -> Counter {
        self.cluster_events.get_or_create(&[("event", event)]).clone()
    }

    pub fn render(&self, readings: &Readings) -> String {
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)
            .and_then(|()| encode_registry(&mut text, &readings.to_registry()))
            .and_then(|()| encode_eof(&mut text))
            .expect("a string takes any text");
        text
    }
}
