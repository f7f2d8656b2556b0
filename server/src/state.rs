//! What all requests share, and the limits that each of them passes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use thawbox_cluster::MasterKey;
use thawbox_supervisor::Node;

use crate::builds::Builds;
use crate::error::{ApiError, Error};
use crate::http::replay::Replays;
use crate::http::{Caller, PublicCaller, body};
use crate::limits::{Access, ConnectionPermit, Limits};
use crate::metrics::{Metrics, Readings};
use crate::records::RecordStore;
use crate::sandboxes::coordinator::Coordinator;
use crate::sandboxes::{KeyBindings, SandboxManager};
use crate::secrets::Vault;
use crate::settings::{PublicPorts, Settings};
use crate::store_health::StoreHealth;
use crate::tenants::{DEFAULT, Tenants};
use crate::volumes::Volumes;

/// The extractor by which handlers get the [`Server`].
pub type Shared = State<Arc<Server>>;

pub struct Server {
    pub node: Node,
    pub tenants: Arc<Tenants>,
    pub metrics: Arc<Metrics>,
    pub limits: Limits,
    pub public_ports: PublicPorts,
    pub sandboxes: Arc<SandboxManager>,
    pub bindings: Arc<KeyBindings>,
    pub builds: Arc<Builds>,
    pub vault: Arc<Vault>,
    pub volumes: Arc<Volumes>,
    pub replays: Replays,
    pub store: StoreHealth,
    is_warm: AtomicBool,
}

impl Server {
    pub fn new(
        node: Node,
        tenants: Arc<Tenants>,
        metrics: Arc<Metrics>,
        coordinator: Arc<dyn Coordinator>,
        records: Arc<dyn RecordStore>,
        key: MasterKey,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let vault = Arc::new(Vault::new(records.clone(), key));
        let volumes =
            Arc::new(Volumes::new(records, tenants.volume_place.clone(), &node.home, &tenants.shared.s3)?);
        let sandboxes = Arc::new(SandboxManager::new(
            &node,
            &tenants,
            &metrics,
            coordinator,
            vault.clone(),
            &volumes,
            settings,
        )?);
        Ok(Self {
            limits: Limits::new(settings, &metrics),
            public_ports: settings.public_ports(),
            bindings: Arc::new(KeyBindings::new(&sandboxes)),
            builds: Arc::new(Builds::new(&sandboxes)),
            volumes,
            vault,
            replays: Replays::default(),
            store: StoreHealth::new(&tenants.sample_store()?)?,
            is_warm: AtomicBool::new(false),
            node,
            tenants,
            metrics,
            sandboxes,
        })
    }

    /// Builds what a first request would have to wait for, proves that a guest runs, and fills the pools.
    pub async fn warm_up(&self) -> Result<(), Error> {
        self.sandboxes.launcher.pools.warm_up().await?;
        self.is_warm.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Why the server should get no new work, if so, whatever the state of S3.
    pub fn not_ready_reason(&self) -> Option<&'static str> {
        if self.sandboxes.launcher.draining.is_cancelled() {
            return Some("the server is shutting down");
        }
        (!self.is_warm.load(Ordering::Relaxed)).then_some("the server is warming up")
    }

    /// Only the operator gets figures that name another tenant.
    pub fn render_metrics(&self, reader: &str) -> String {
        let (running, paused) = self.sandboxes.tracker.registry.counts();
        let mut pools = self.sandboxes.launcher.pools.readings();
        let pooled = pools.iter().map(|pool| pool.waiting).sum();
        pools.retain(|pool| reader == DEFAULT || pool.tenant.as_ref().is_none_or(|owner| owner == reader));
        self.metrics.render(&Readings {
            sandboxes: [("running", running), ("paused", paused), ("pooled", pooled)],
            reserved_memory: self.sandboxes.tracker.running.memory(),
            running_builds: self.builds.count_running(),
            is_store_usable: self.store.is_usable(),
            folders: [
                ("home", self.node.home.path().into()),
                ("cache", self.node.cache.folder().into()),
                ("shared_memory", "/dev/shm".into()),
            ],
            pools,
        })
    }

    /// Has `handle` answer a request, unless its tenant is at a limit. The request gets a [`Caller`] and a
    /// [`crate::limits::Reservation`] as extensions, and its response gets the [`Caller`].
    pub async fn within_limits<F: Future<Output: IntoResponse>>(
        &self,
        tenant: &str,
        access: Access<'_>,
        mut request: Request,
        handle: impl FnOnce(Request) -> F,
    ) -> Response {
        let caller = Caller(tenant.into());
        let rate = self.tenants.ceiling(tenant).requests_per_second();
        let connection =
            request.extensions_mut().remove::<Arc<ConnectionPermit>>().ok_or_else(ApiError::failed);
        let admitted = connection.and_then(|connection| self.limits.admit(tenant, rate, access, &connection));
        // Any other request may have had an effect, so its answer must not be replaced by a refusal.
        let is_query = matches!(access, Access::Api) && request.method() == Method::GET;
        let answer = async {
            let memory = admitted?;
            request.extensions_mut().insert(caller.clone());
            request.extensions_mut().insert(memory.clone());
            let response = handle(request).await.into_response();
            if is_query {
                memory.grow(response.body().size_hint().lower() as usize)?;
            }
            Ok::<_, ApiError>(body::holding(response, memory))
        };
        let mut response = answer.await.into_response();
        response.extensions_mut().insert(caller);
        if let Access::Public = access {
            response.extensions_mut().insert(PublicCaller);
        }
        response
    }
}
