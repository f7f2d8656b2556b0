//! The cluster's objects, its store and its other servers, as this server reaches them.

use std::collections::{HashMap, HashSet};
use std::env;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use thawbox_api::Config;
use thawbox_api::config::{Accel, s3};
use thawbox_cluster::objects::{ClaimSpec, FORMAT, RecordSpec, SandboxSpec, ServerSpec, State, TemplateSpec};
use thawbox_cluster::placement::{self, Candidate, Needs};
use thawbox_cluster::{
    AuditArchive, Change, Collection, EncryptedStore, Files, Kubernetes, MasterKey, Membership, Seats,
    Stored, tls,
};
use thawbox_s3::{Bucket, CredentialSource};
use thawbox_state::RemoteSnapshot;
use thawbox_supervisor::Node;
use thawbox_vmm_client::MonitorLauncher;
use tokio_rustls::TlsAcceptor;

use super::peers::{Call, Peers};
use super::store_claim;
use crate::error::Error;
use crate::metrics::Metrics;
use crate::settings::{ClusterSettings, Settings};
use crate::state::Server;

pub const PEER_PORT: u16 = 7071;
pub const KEY_VARIABLE: &str = "THAWBOX_CLUSTER_KEY";
/// How long a server waits to hear what the others have changed just now.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);

pub type Peer = Arc<Stored<ServerSpec>>;
/// What one server has changed just now.
pub type RecentChanges = (Vec<Change<SandboxSpec>>, Vec<Change<ClaimSpec>>);

pub struct Context {
    pub node: Node,
    pub launcher: MonitorLauncher,
    pub settings: ClusterSettings,
    pub metrics: Arc<Metrics>,
    pub key: MasterKey,
    /// What does not change of this server's own object.
    pub own: ServerSpec,
    pub membership: Membership,
    pub sandboxes: Arc<Collection<SandboxSpec>>,
    pub claims: Arc<Collection<ClaimSpec>>,
    pub templates: Arc<Collection<TemplateSpec>>,
    pub records: Arc<Collection<RecordSpec>>,
    pub seats: Seats,
    /// The name of the cluster's own in S3.
    pub folder: String,
    pub store: Arc<EncryptedStore>,
    pub files: Files,
    pub audit: AuditArchive,
    pub peers: Peers,
    server: OnceLock<Weak<Server>>,
    /// When the latest [`Self::catch_up`] began.
    caught_up: tokio::sync::Mutex<Instant>,
}

fn variable(name: &str) -> Result<String, Error> {
    env::var(name)
        .map_err(|_| Error::Invalid(format!("a server of a cluster needs {name}, which the Helm chart sets")))
}

pub fn pod_address() -> Result<IpAddr, Error> {
    let text = variable("THAWBOX_POD_IP")?;
    text.parse().map_err(|_| Error::Invalid(format!("THAWBOX_POD_IP must be an IP address, not {text:?}")))
}

impl Context {
    /// Also returns what accepts the other servers at `address`.
    pub async fn join(
        node: &Node,
        shared: &Config,
        settings: &Settings,
        cluster: &ClusterSettings,
        address: SocketAddr,
        metrics: &Arc<Metrics>,
    ) -> Result<(Arc<Self>, TlsAcceptor), Error> {
        let key = MasterKey::new(&variable(KEY_VARIABLE)?, &cluster.name);
        let key = key.map_err(|problem| Error::Invalid(format!("{KEY_VARIABLE}: {problem}")))?;
        let folder = RemoteSnapshot::parse_folder(&cluster.storage, &shared.s3);
        let (bucket, prefix) =
            folder.map_err(|error| Error::Invalid(format!("serve.cluster.storage: {error}")))?;
        let service = s3::service(&shared.s3, CredentialSource::from_env())?;
        let open = |folder: &str| {
            EncryptedStore::new(
                Bucket::new(service.clone(), &bucket),
                format!("{prefix}clusters/{folder}/"),
                &key,
            )
        };

        let kubernetes = Kubernetes::in_pod(&cluster.name)?;
        let (servers, sandboxes, claims, templates, records) = tokio::try_join!(
            Collection::open(&kubernetes),
            Collection::open(&kubernetes),
            Collection::open(&kubernetes),
            Collection::open(&kubernetes),
            Collection::open(&kubernetes),
        )?;
        let is_new = sandboxes.filter(|_| true).is_empty()
            && templates.filter(|_| true).is_empty()
            && records.filter(|_| true).is_empty();
        let (folder, store) = store_claim::open(&claims, cluster, &key, is_new, open).await?;
        let store = Arc::new(store);

        let accel = shared.accel.unwrap_or(Accel::Kvm);
        let launcher = node.launcher(accel)?;
        let cpu = launcher.host.cpu_identity(&node.progress).await.map_err(thawbox_api::Error::from)?;
        let monitor = launcher.identity().await.map_err(thawbox_api::Error::from)?;
        let own = ServerSpec {
            pod: variable("THAWBOX_POD_NAME")?,
            node: variable("THAWBOX_NODE_NAME")?,
            address: address.to_string(),
            format: FORMAT,
            lease_millis: cluster.lease.0.as_millis() as u64,
            max_sandboxes: settings.max_sandboxes(),
            max_memory: settings.max_memory(),
            cpu: cpu.to_string()[..16].into(),
            monitor: monitor.to_string()[..16].into(),
            ..ServerSpec::default()
        };
        let membership = Membership::join(servers, node.home.fence(), own.clone()).await?;
        tracing::info!(cluster = cluster.name, server = membership.id, "joined");
        let (connecting, accepting) = tls::configs(&key);
        let context = Self {
            // It has this server's fence.
            launcher: node.launcher(accel)?,
            node: node.clone(),
            settings: cluster.clone(),
            metrics: metrics.clone(),
            seats: Seats::new(&claims, &key, &membership.id),
            files: Files::new(&store),
            audit: AuditArchive::new(&store, node.home.audit_logs()),
            peers: Peers::new(connecting),
            server: OnceLock::new(),
            caught_up: Instant::now().into(),
            key,
            own,
            membership,
            sandboxes,
            claims,
            templates,
            records,
            folder,
            store,
        };
        Ok((Arc::new(context), Arc::new(accepting).into()))
    }

    /// From now on, this server's object says whether `server` is ready, and what its pools hold.
    pub fn attach(&self, server: &Arc<Server>) {
        self.server.get_or_init(|| Arc::downgrade(server));
    }

    /// This server's object, as it should be now.
    pub fn describe(&self) -> ServerSpec {
        let Some(server) = self.server.get().and_then(Weak::upgrade) else { return self.own.clone() };
        ServerSpec {
            ready: server.not_ready_reason().is_none(),
            warm: server.sandboxes.launcher.pools.warm_templates(),
            cached: self.files.cached(),
            ..self.own.clone()
        }
    }

    pub fn is_draining(&self) -> bool {
        let server = self.server.get().and_then(Weak::upgrade);
        server.is_some_and(|server| server.sandboxes.launcher.draining.is_cancelled())
    }

    pub fn is_own(&self, server: &Option<String>) -> bool {
        server.as_ref() == Some(&self.membership.id)
    }

    /// The other servers that are likely to answer.
    pub fn others(&self) -> Vec<Peer> {
        let mut servers = self.membership.responsive();
        servers.retain(|server| server.name != self.membership.id);
        servers
    }

    /// The best server that is ready and seems to have room, of those that have not `declined`.
    pub fn place(&self, needs: &Needs, declined: &HashSet<String>) -> Option<Peer> {
        let mut servers = self.membership.responsive();
        servers.retain(|server| !declined.contains(&server.name));
        let own = self.describe();
        let mut loads =
            HashMap::<&str, (usize, u64)>::from_iter(servers.iter().map(|server| (&*server.name, (0, 0))));
        self.sandboxes.for_each(|Stored { spec, .. }| {
            let server = spec.server.as_deref().filter(|_| spec.state == State::Running);
            if let Some((count, memory)) = server.and_then(|server| loads.get_mut(server)) {
                *count += 1;
                *memory += spec.memory;
            }
        });
        let (ready, candidates): (Vec<_>, Vec<_>) = servers
            .iter()
            .filter_map(|server| {
                let is_local = server.name == self.membership.id;
                let spec = if is_local { &own } else { &server.spec };
                let (sandboxes, memory) = loads[&*server.name];
                spec.ready.then_some((server, Candidate { spec, is_local, sandboxes, memory }))
            })
            .unzip();
        placement::choose(&candidates, needs).map(|index| ready[index].clone())
    }

    /// Makes sure that the copies of sandboxes and claims have every change that a client can have been told of.
    /// A watch is a few milliseconds behind.
    pub async fn catch_up(&self) {
        let asked = Instant::now();
        let mut began = self.caught_up.lock().await;
        if *began > asked {
            return;
        }
        let now = Instant::now();
        let others = self.others();
        let calls = others.iter().map(|peer| self.peers.call(peer, Call::RecentChanges, CATCH_UP_TIMEOUT));
        for (sandboxes, claims) in join_all(calls).await.into_iter().flatten().collect::<Vec<RecentChanges>>()
        {
            self.sandboxes.apply(sandboxes);
            self.claims.apply(claims);
        }
        *began = now;
    }

    pub fn count(&self, event: &'static str) {
        self.metrics.cluster_events(event).inc();
    }
}

/// What a server needs to resume a sandbox.
pub fn needs_of(SandboxSpec { memory, format, cpu, unfit_cpus, objects, .. }: &SandboxSpec) -> Needs {
    Needs {
        memory: *memory,
        format: *format,
        cpu: Some(cpu.clone()),
        unfit_cpus: unfit_cpus.clone(),
        template: None,
        objects: objects.clone(),
    }
}
