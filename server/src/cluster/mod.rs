//! The server as one of several in Kubernetes.
//!
//! Each sandbox has at most one owner, which holds it in its home folder exactly as a single host would. This module
//! only decides who that is, brings requests there, and keeps a copy in Kubernetes and S3 from which another can take over.
//!
//! | Module | Job |
//! |---|---|
//! | `context`, `store_claim`, `peers` | the cluster's objects and its store; calls to the other servers |
//! | `owned`, `gate`, `summary` | one sandbox that this server owns, and its copy |
//! | `claims` | the server of a session, of an idempotency key and of a tenant's builds |
//! | `catalog`, `bases` | the snapshots, images and base snapshots that all servers have |
//! | `records` | tenants' secrets, and the names of their volumes |
//! | `ledger` | the cluster's answers to the [`Coordinator`]'s questions |
//! | `transfers` | takes sandboxes over, and hands them on |
//! | `gateway` | what a request is for, and how it gets to that one's server |
//! | `store_socket`, `janitor`, `garbage` | what a server does unasked |

mod bases;
mod catalog;
mod claims;
mod context;
mod garbage;
mod gate;
mod gateway;
mod janitor;
mod ledger;
mod owned;
mod peers;
mod records;
mod store_claim;
mod store_socket;
mod summary;
mod transfers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bases::Bases;
use catalog::Catalog;
use context::Context;
pub use gateway::{Entrance, Gateway};
use ledger::{Ledger, OwnedSandboxes};
use records::ClusterRecords;
use thawbox_api::{Cause, Config};
use thawbox_client::removal;
use thawbox_cluster::MasterKey;
use thawbox_cluster::objects::{State, TemplateKind};
use thawbox_state::{ClusterStore, Status};
use thawbox_supervisor::Node;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use transfers::Transfers;

use crate::error::Error;
use crate::metrics::Metrics;
use crate::optional_file;
use crate::records::RecordStore;
use crate::sandboxes::coordinator::Coordinator;
use crate::settings::Settings;
use crate::state::Server;
use crate::tenants::Tenants;

/// The least that a drain lasts. Nodes take a moment to stop sending connections to a pod that is ending, and a client
/// that is at work gets an answer which tells it to close its connection.
const LINGER: Duration = Duration::from_secs(3);

/// Where the other servers connect.
pub struct PeerListener {
    pub socket: TcpListener,
    pub tls: TlsAcceptor,
}

/// A server that has joined its cluster, and has its snapshots and images.
pub struct Joined {
    context: Arc<Context>,
    catalog: Arc<Catalog>,
    bases: Bases,
    owned: Arc<OwnedSandboxes>,
    listener: PeerListener,
    heartbeat: JoinHandle<thawbox_cluster::Error>,
}

/// A server that takes part in its cluster.
pub struct Member {
    transfers: Arc<Transfers>,
    heartbeat: JoinHandle<thawbox_cluster::Error>,
    chores: JoinSet<std::convert::Infallible>,
}

/// Joins the cluster, if the settings have one. `shared` are those of every sandbox.
pub async fn join(
    node: &Node,
    shared: &Config,
    settings: &Settings,
    metrics: &Arc<Metrics>,
) -> Result<Option<Joined>, Error> {
    let home = node.home.path();
    let was_member = node.cluster_store().is_some();
    let Some(cluster) = &settings.cluster else {
        let problem =
            format!("{home:?} belongs to a server of a cluster: give this one its own THAWBOX_HOME");
        return if was_member { Err(Error::Invalid(problem)) } else { Ok(None) };
    };
    if !was_member && !node.sandboxes().list()?.is_empty() {
        return Err(Error::Invalid(format!(
            "{home:?} has sandboxes of a single host: give a server of a cluster its own THAWBOX_HOME"
        )));
    }
    let all_settings = settings.tenants.values().map(|tenant| &tenant.sandbox).chain([shared]);
    if let Some(volume) = all_settings.flat_map(|config| &config.volumes).find(|volume| volume.is_writable())
    {
        return Err(Error::Invalid(format!(
            "a sandbox that moves cannot write to the folder {:?} of one node: make the volume read-only or cow, or use S3",
            volume.source
        )));
    }
    let address = SocketAddr::new(context::pod_address()?, context::PEER_PORT);
    let socket = TcpListener::bind(address).await.map_err(|cause| Error::Listen(address, cause))?;
    let (context, tls) = Context::join(node, shared, settings, cluster, address, metrics).await?;
    let heartbeat = tokio::spawn({
        let context = context.clone();
        async move { context.membership.keep(|| context.describe()).await }
    });
    if was_member {
        forget_earlier_run(&context)?;
    }
    tokio::spawn(store_socket::serve(context.clone(), ClusterStore::listen(&node.home)?));
    let catalog = Arc::new(Catalog::new(&context));
    catalog.pull().await?;
    let mut bases = Bases::new(&context).await?;
    if let Err(error) = bases.pull().await {
        tracing::warn!(%error, "failure");
    }
    let listener = PeerListener { socket, tls };
    Ok(Some(Joined { context, catalog, bases, owned: Arc::default(), listener, heartbeat }))
}

/// After a restart of its container, the home folder is only worth keeping for the sandboxes that were running.
fn forget_earlier_run(context: &Context) -> Result<(), thawbox_api::Error> {
    let node = &context.node;
    for (dir, status) in node.sandboxes().list()? {
        let object = context.sandboxes.get(&dir.id);
        if object
            .is_some_and(|object| context.is_own(&object.spec.server) && object.spec.state == State::Running)
        {
            continue;
        }
        if status == Status::Paused {
            node.sandboxes().lock_paused(&dir.id)?.delete_folder()?;
        } else {
            let node = node.clone();
            tokio::spawn(async move { removal::remove(&node, &dir.id, Cause::Discarded).await });
        }
    }
    // They would count as new, and bring back what has been removed since.
    for kind in [TemplateKind::Snapshot, TemplateKind::Image] {
        for name in catalog::local_names(node, kind)? {
            optional_file::remove(&catalog::path_of(node, kind, &name)?)?;
        }
    }
    Ok(())
}

impl Joined {
    pub fn signing_key(&self) -> [u8; 32] {
        self.context.key.derive(&["signing"])
    }

    /// Where tenants' secrets are kept, and the key that encrypts them.
    pub fn records(&self) -> (Arc<dyn RecordStore>, MasterKey) {
        (Arc::new(ClusterRecords(self.context.clone())), self.context.key.clone())
    }

    pub fn coordinator(&self, tenants: &Arc<Tenants>) -> Arc<dyn Coordinator> {
        Arc::new(Ledger::new(&self.context, tenants, &self.catalog, &self.owned))
    }

    /// Also returns what the listener needs.
    pub fn start(self, server: &Arc<Server>) -> (Member, (Arc<Gateway>, PeerListener)) {
        let Self { context, catalog, bases, owned, listener, heartbeat } = self;
        context.attach(server);
        let store = context.store.clone();
        server.store.add(move || store.check());
        let transfers = Arc::new(Transfers::new(&context, &server.sandboxes, &owned));
        let mut chores = JoinSet::new();
        chores.spawn(janitor::run(transfers.clone()));
        chores.spawn(catalog.clone().keep_in_step());
        chores.spawn(bases.keep_in_step());
        chores.spawn(garbage::run(context));
        let gateway = Arc::new(Gateway::new(server, &transfers, catalog));
        (Member { transfers, heartbeat, chores }, (gateway, listener))
    }
}

impl Member {
    /// Tells the others that the server has become ready.
    pub fn announcer(&self) -> impl Fn() + use<> {
        let context = self.transfers.context.clone();
        move || context.membership.announce()
    }

    /// Waits until the others have given this server up.
    pub async fn expelled(&mut self) -> Error {
        (&mut self.heartbeat).await.expect("the heartbeat does not panic").into()
    }

    /// Moves the running sandboxes to other servers, gives up the paused ones, and leaves the cluster. A sandbox's
    /// requests get up to `grace` to end first.
    pub async fn drain(mut self, grace: Duration) -> Result<(), Error> {
        let linger = tokio::time::sleep(LINGER);
        let transfers = self.transfers.clone();
        transfers.context.membership.announce();
        self.chores.abort_all();
        let sealed = tokio::select! {
            sealed = transfers.drain(grace) => sealed,
            error = self.expelled() => return Err(error),
        };
        self.heartbeat.abort();
        let left = transfers.context.membership.leave().await;
        for gate in sealed {
            gate.close();
        }
        linger.await;
        Ok(left?)
    }
}
