//! What requests may take of the server: connections, memory and a rate. Past a limit they are refused at once.

mod connections;
mod memory;
mod quota;
mod rate;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub use connections::{AnonymousConnections, ConnectionPermit};
pub use memory::{GUEST_CONNECTION, Reservation, SANDBOX_MEMORY};
use prometheus_client::metrics::counter::Counter;
use quota::Quota;
pub use rate::TokenBucket;
use thawbox_protocol::lock;
use tokio::sync::Semaphore;

use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::settings::Settings;

/// What a request to the API is counted as, without its body and its answer.
const API_REQUEST: usize = 64 << 10;

pub struct Limits {
    pub anonymous: Arc<AnonymousConnections>,
    tenants: Budgets,
    /// Anybody can visit a public port, so those requests must not use up the budgets of the port's tenant.
    public: Budgets,
    connection_refusals: Counter,
    memory_refusals: Counter,
    rate_refusals: Counter,
}

struct Budgets {
    connections: Arc<Quota>,
    memory: Arc<Quota>,
    /// By tenant.
    rates: Mutex<BTreeMap<String, TokenBucket>>,
}

/// What a request has shown that it may reach.
#[derive(Clone, Copy)]
pub enum Access<'a> {
    /// The API, with a key.
    Api,
    /// A sandbox, with a token or a signature. This has a permit for each byte that its requests may still hold.
    Sandbox(&'a Arc<Semaphore>),
    /// A sandbox's public ports, with neither.
    Public,
}

impl Limits {
    pub fn new(settings: &Settings, metrics: &Metrics) -> Self {
        let budgets = |caller| Budgets {
            connections: Quota::new(settings.max_connections(), metrics.connections(caller)),
            memory: Quota::new(settings.max_request_memory(), metrics.request_memory(caller)),
            rates: Mutex::default(),
        };
        Self {
            anonymous: AnonymousConnections::new(
                settings.max_anonymous_connections(),
                metrics.connections("anonymous"),
                metrics.refusals("anonymous_connections"),
            ),
            tenants: budgets("tenant"),
            public: budgets("public"),
            connection_refusals: metrics.refusals("connections"),
            memory_refusals: metrics.refusals("memory"),
            rate_refusals: metrics.refusals("rate"),
        }
    }

    /// Counts a connection for a tenant whose request another server answers. If there is no room, it stays anonymous.
    pub fn assign(&self, tenant: &str, is_public: bool, connection: &ConnectionPermit) {
        connection
            .assign(if is_public { &self.public.connections } else { &self.tenants.connections }, tenant);
    }

    /// Counts a request, unless its tenant is at a limit. `rate` is how many it may send in a second.
    pub fn admit(
        &self,
        tenant: &str,
        rate: u32,
        access: Access,
        connection: &ConnectionPermit,
    ) -> Result<Reservation, ApiError> {
        let (budgets, sandbox, bytes) = match access {
            Access::Api => (&self.tenants, None, API_REQUEST),
            Access::Sandbox(memory) => (&self.tenants, Some(memory.clone()), GUEST_CONNECTION),
            Access::Public => (&self.public, None, GUEST_CONNECTION),
        };
        if !connection.assign(&budgets.connections, tenant) {
            self.connection_refusals.inc();
            return Err(ApiError::full("you have as many connections open as you may"));
        }
        if !lock(&budgets.rates).entry(tenant.into()).or_default().take(rate, Instant::now()) {
            self.rate_refusals.inc();
            return Err(ApiError::full(format!("you may send at most {rate} requests a second")));
        }
        let memory = Reservation::new(budgets.memory.permit(tenant), sandbox, self.memory_refusals.clone());
        memory.grow(bytes).map(|()| memory)
    }
}
