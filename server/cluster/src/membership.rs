//! Which servers are alive. Kubernetes does not stop the pod of a node that is cut off, so servers fence themselves.
//!
//! Each renews its object, and its guests may act for one lease from when the last confirmed renewal was sent. Another
//! server that has seen no renewal for a lease and a half deletes the object, unless it has changed. From then on a
//! renewal fails, and the sandboxes are anybody's to take. No clocks are compared.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use thawbox_api::id::random_hex;
use thawbox_protocol::lock;
use thawbox_store::Digest;
use thawbox_vmm_client::Fence;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::objects::ServerSpec;
use crate::{Collection, Error, LOG, Stored};

const RENEWALS_PER_LEASE: u32 = 6;

/// This server's place among the others.
pub struct Membership {
    /// The name of its object.
    pub id: String,
    /// All servers, this one among them.
    pub servers: Arc<Collection<ServerSpec>>,
    lease: Duration,
    fence: PathBuf,
    /// An id is never used again once its object is gone.
    dead: Mutex<HashSet<String>>,
    joined: Instant,
    /// By id, when each server that has lately been seen would be expelled.
    deadlines: Mutex<HashMap<String, Instant>>,
    renew_now: Notify,
}

impl Membership {
    /// Joins the cluster, as the server that last had this `fence` if that one still counts as alive.
    pub async fn join(
        servers: Arc<Collection<ServerSpec>>,
        fence: PathBuf,
        spec: ServerSpec,
    ) -> Result<Self, Error> {
        let lease = Duration::from_millis(spec.lease_millis);
        let spec = ServerSpec { renewed: crate::now(), ..spec };
        let sent = Fence::now();
        let mut joined = match Fence::open(&fence)? {
            Some(earlier) => servers.overwrite(earlier.server(), spec.clone()).await?,
            None => None,
        };
        let id = loop {
            match joined {
                Some(object) => break object.name.clone(),
                None => joined = servers.create(&random_hex(8)?, spec.clone()).await?,
            }
        };
        Fence::extend(&fence, &id, sent + lease)?;
        Ok(Self {
            id,
            servers,
            lease,
            fence,
            dead: Mutex::default(),
            joined: Instant::now(),
            deadlines: Mutex::default(),
            renew_now: Notify::new(),
        })
    }

    /// Renews this server's object with what `describe` says, and expels the servers that have stopped renewing
    /// theirs. It returns when this one has been expelled.
    pub async fn keep(&self, describe: impl Fn() -> ServerSpec) -> Error {
        let interval = self.lease / RENEWALS_PER_LEASE;
        let mut renewed = Instant::now();
        let mut in_contact_since = renewed;
        let mut has_failed = false;
        loop {
            let began = Instant::now();
            self.note_deadlines();
            match timeout(2 * interval, self.renew(describe())).await {
                Ok(Ok(())) => {
                    // If the API server was down, the others had no chance to renew either.
                    if renewed.elapsed() > self.lease / 2 {
                        in_contact_since = Instant::now();
                    }
                    renewed = Instant::now();
                    if std::mem::take(&mut has_failed) {
                        tracing::info!(target: LOG, "lease_renewed");
                    }
                    // One that hangs is tried again after the next renewal.
                    let _ = timeout(interval, self.expel_silent(in_contact_since)).await;
                }
                Ok(Err(Error::Expelled)) => return Error::Expelled,
                failure if !has_failed => {
                    let error = failure.ok().and_then(Result::err).map(|error| error.to_string());
                    tracing::error!(target: LOG, error = error.unwrap_or("it took too long".into()), "lease_not_renewed");
                    has_failed = true;
                }
                _ => {}
            }
            let wait = if has_failed { interval / 4 } else { interval };
            let _ = timeout(wait.saturating_sub(began.elapsed()), self.renew_now.notified()).await;
        }
    }

    /// Has the others hear of a change to this server without waiting for the next renewal.
    pub fn announce(&self) {
        self.renew_now.notify_one();
    }

    async fn renew(&self, spec: ServerSpec) -> Result<(), Error> {
        let sent = Fence::now();
        let spec = ServerSpec { renewed: crate::now(), ..spec };
        self.servers.overwrite(&self.id, spec).await?.ok_or(Error::Expelled)?;
        Ok(Fence::extend(&self.fence, &self.id, sent + self.lease)?)
    }

    async fn expel_silent(&self, in_contact_since: Instant) {
        let is_silent = |server: &Stored<ServerSpec>| {
            server.name != self.id && server.seen.max(in_contact_since).elapsed() > patience(lease_of(server))
        };
        for server in self.servers.filter(is_silent) {
            match self.servers.delete(&server).await {
                Ok(true) => {
                    tracing::warn!(target: LOG, server = server.name, pod = server.spec.pod, "server_lost")
                }
                Ok(false) => {}
                Err(error) => tracing::warn!(target: LOG, %error, "failure"),
            }
        }
    }

    /// Gives up all that this server owns. None of its guests may be running.
    pub async fn leave(&self) -> Result<(), Error> {
        while let Some(own) = self.servers.get(&self.id) {
            self.servers.delete(&own).await?;
        }
        Ok(())
    }

    /// The server with this `id`, unless it is certain to have gone.
    pub async fn alive(&self, id: Option<&str>) -> Result<Option<Arc<Stored<ServerSpec>>>, Error> {
        let Some(id) = id.filter(|id| !lock(&self.dead).contains(*id)) else { return Ok(None) };
        if let Some(server) = self.servers.get(id) {
            return Ok(Some(server));
        }
        let server = self.servers.fetch(id).await?;
        if server.is_none() {
            lock(&self.dead).insert(id.into());
        }
        Ok(server)
    }

    /// Whether the guests of a server that has gone may still be acting, because somebody has deleted its object early.
    pub fn may_still_act(&self, id: Option<&str>) -> bool {
        let deadline =
            |id| lock(&self.deadlines).get(id).copied().unwrap_or(self.joined + patience(self.lease));
        id.is_some_and(|id| deadline(id) > Instant::now())
    }

    fn note_deadlines(&self) {
        let mut deadlines = lock(&self.deadlines);
        deadlines.retain(|_, deadline| *deadline > Instant::now());
        self.servers.for_each(|server| {
            deadlines.insert(server.name.clone(), server.seen + patience(lease_of(server)));
        });
    }

    /// Waits until the server with this `id` has gone.
    pub async fn gone(&self, id: &str) {
        let mut changes = self.servers.subscribe();
        while self.servers.get(id).is_some() && changes.changed().await.is_ok() {}
    }

    /// The servers that have missed no more than two renewals.
    pub fn responsive(&self) -> Vec<Arc<Stored<ServerSpec>>> {
        self.servers.filter(|server| server.seen.elapsed() < lease_of(server) / 2)
    }

    /// Tells whether the chore with a given name falls to this server. Two may rarely both think so.
    pub fn chores(&self) -> impl Fn(&str) -> bool + use<'_> {
        let mut servers = self.responsive();
        servers.retain(|server| server.spec.ready);
        move |chore| {
            let rank = |server: &&Arc<Stored<ServerSpec>>| {
                Digest::of_parts(&[server.name.as_bytes(), chore.as_bytes()])
            };
            servers.iter().max_by_key(rank).is_some_and(|server| server.name == self.id)
        }
    }
}

/// For how long a server may be silent.
fn patience(lease: Duration) -> Duration {
    lease * 3 / 2
}

fn lease_of(server: &Stored<ServerSpec>) -> Duration {
    Duration::from_millis(server.spec.lease_millis)
}
