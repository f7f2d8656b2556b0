//! What the cluster answers when a server wants to start, keep or list something.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use serde_json::Value;
use thawbox_cluster::objects::{FORMAT, SandboxSpec, State, TemplateKind};
use thawbox_cluster::{AuditSegments, Error, Seat};
use thawbox_protocol::lock;
use thawbox_snapshot::Manifest;
use thawbox_vmm_client::Snapshot;

use super::catalog::Catalog;
use super::claims::{self, ClaimKey};
use super::context::Context;
use super::owned::Owned;
use super::summary::{self, Summary};
use crate::error::ApiError;
use crate::sandboxes::coordinator::{Agreement, BuildPermit, Coordinator};
use crate::sandboxes::{Listing, ManagedSandbox, SandboxState};
use crate::tenants::{Source, Tenants};
use crate::time;

const FIRST_EPOCH: u32 = 1;

/// The sandboxes that this server owns, by id.
#[derive(Default)]
pub struct OwnedSandboxes(Mutex<HashMap<String, Arc<Owned>>>);

impl OwnedSandboxes {
    /// Keeps it, and its copy up to date, until it has ended or has left.
    pub fn insert(self: &Arc<Self>, owned: Arc<Owned>) {
        lock(&self.0).insert(owned.sandbox.id.clone(), owned.clone());
        let all = self.clone();
        tokio::spawn(async move {
            owned.keep().await;
            lock(&all.0).remove(&owned.sandbox.id);
        });
    }

    pub fn get(&self, id: &str) -> Option<Arc<Owned>> {
        lock(&self.0).get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Owned>> {
        lock(&self.0).values().cloned().collect()
    }
}

pub struct Ledger {
    context: Arc<Context>,
    tenants: Arc<Tenants>,
    catalog: Arc<Catalog>,
    owned: Arc<OwnedSandboxes>,
    /// The records of the templates from other kinds of CPU that this one is known to run.
    fitting: Mutex<HashSet<String>>,
}

impl Ledger {
    pub fn new(
        context: &Arc<Context>,
        tenants: &Arc<Tenants>,
        catalog: &Arc<Catalog>,
        owned: &Arc<OwnedSandboxes>,
    ) -> Self {
        Self {
            context: context.clone(),
            tenants: tenants.clone(),
            catalog: catalog.clone(),
            owned: owned.clone(),
            fitting: Mutex::default(),
        }
    }

    /// `None` for a tenant with no ceiling.
    async fn take_seat(&self, tenant: &str, holder: &str) -> Result<Option<Seat>, ApiError> {
        let Some(ceiling) = self.tenants.ceiling(tenant).sandboxes else { return Ok(None) };
        let mut seat = self.context.seats.take(tenant, ceiling, holder).await?;
        if seat.is_none() {
            self.context.catch_up().await;
            seat = self.context.seats.take(tenant, ceiling, holder).await?;
        }
        seat.map(Some).ok_or_else(|| ApiError::at_ceiling(ceiling))
    }

    async fn seat(&self, owned: &Owned) -> Result<(), ApiError> {
        let mut seat = owned.seat.lock().await;
        *seat = self.take_seat(&owned.sandbox.tenant, &owned.sandbox.id).await?;
        Ok(())
    }

    async fn admit_new(&self, sandbox: &Arc<ManagedSandbox>) -> Result<(), ApiError> {
        let context = &self.context;
        let record = sandbox.record().clone();
        self.check_template(&record.tenant, &record.request.source).await?;
        let metadata = summary::upload_metadata(context, sandbox).await?;
        let key = record.key().map(|key| ClaimKey { tenant: record.tenant.clone(), key: Some(key.clone()) });
        let mut spec = SandboxSpec {
            tenant: record.tenant,
            template: record.template,
            server: Some(context.membership.id.clone()),
            node: Some(context.own.node.clone()),
            epoch: FIRST_EPOCH,
            format: FORMAT,
            cpu: context.own.cpu.clone(),
            memory: record.size.1,
            claim: key.map(|key| key.name(context)),
            metadata: metadata.as_ref().map(|uploaded| uploaded.name.to_string()),
            ..SandboxSpec::default()
        };
        let owned = Owned::new(context, sandbox, FIRST_EPOCH, AuditSegments::default());
        owned.describe(&Summary::of(sandbox).await, &mut spec)?;
        self.owned.insert(owned.clone());
        // A drain may have looked for sandboxes already.
        if context.is_draining() {
            return Err(ApiError::draining());
        }

        let claim = spec.claim.clone();
        let create = async {
            let taken = || ApiError::logged(&format!("the id {} is taken", sandbox.id));
            context.sandboxes.create(&sandbox.id, spec).await?.ok_or_else(taken)?;
            // With no object, other servers would take the key's sandbox for one that has ended.
            if let Some(name) = claim {
                let has_ended = |id: &str| {
                    self.owned.get(id).is_some_and(|old| matches!(old.sandbox.state(), SandboxState::Gone))
                };
                let before = claims::bind(context, &name, &sandbox.id, has_ended).await?;
                *lock(&owned.claim) = Some((name, Some(before)));
            }
            Ok(())
        };
        // Neither is given up halfway, so that the sandbox's end finds all that there is to undo.
        let (created, seated) = tokio::join!(create, self.seat(&owned));
        seated.and(created)
    }

    async fn admit_resume(&self, sandbox: &ManagedSandbox) -> Result<(), ApiError> {
        let context = &self.context;
        let owned = self.owned.get(&sandbox.id).ok_or_else(ApiError::moved)?;
        if context.sandboxes.get(&sandbox.id).is_some_and(|object| object.spec.cpu != context.own.cpu)
            && let Some(record) = sandbox.dir.paused_record()?
            && let Err(error) = self.check_cpu(&record.manifest).await
        {
            let exclude = |spec: &mut SandboxSpec| {
                if error.reroute.is_some() && !spec.unfit_cpus.contains(&context.own.cpu) {
                    spec.unfit_cpus.push(context.own.cpu.clone());
                }
                Ok(())
            };
            owned.write(exclude).await?;
            return Err(error);
        }
        self.seat(&owned).await?;
        let run = |spec: &mut SandboxSpec| {
            spec.state = State::Running;
            spec.expires = None;
            spec.cpu.clone_from(&context.own.cpu);
            spec.unfit_cpus.clear();
            // It makes a new version, so that no earlier write which is still on its way can land.
            spec.started = time::now().max(spec.started + 1);
            Ok(())
        };
        Ok(owned.write(run).await?)
    }

    async fn check_template(&self, tenant: &str, source: &Source) -> Result<(), ApiError> {
        let source =
            if *source == Source::Configured { &self.tenants.configured_source(tenant) } else { source };
        let Source::Snapshot(name) = source else { return Ok(()) };
        let Some(object) = self.catalog.object(TemplateKind::Snapshot, name) else { return Ok(()) };
        if object.spec.cpu != self.context.own.cpu && !lock(&self.fitting).contains(&object.spec.record) {
            self.check_cpu(&self.context.node.snapshots().load(name)?.manifest).await?;
            lock(&self.fitting).insert(object.spec.record.clone());
        }
        Ok(())
    }

    async fn check_cpu(&self, manifest: &Manifest) -> Result<(), ApiError> {
        Snapshot::check(manifest, &self.context.launcher).await.map_err(|error| {
            if !error.is_bad_snapshot() {
                return ApiError::logged(&error);
            }
            ApiError::conflict(format!("no server that has room can run the snapshot: {error}"))
                .for_another_server()
        })
    }
}

impl Coordinator for Ledger {
    fn check_ceiling<'a>(&'a self, tenant: &'a str) -> Agreement<'a> {
        Box::pin(async move {
            let Some(ceiling) = self.tenants.ceiling(tenant).sandboxes else { return Ok(()) };
            let is_full = || self.context.seats.taken(tenant).len() >= ceiling;
            if is_full() {
                self.context.catch_up().await;
            }
            if is_full() { Err(ApiError::at_ceiling(ceiling)) } else { Ok(()) }
        })
    }

    fn admit<'a>(&'a self, sandbox: &'a Arc<ManagedSandbox>) -> Agreement<'a> {
        match sandbox.state() {
            SandboxState::Starting => self.admit_new(sandbox).boxed(),
            _ => self.admit_resume(sandbox).boxed(),
        }
    }

    fn admit_build<'a>(&'a self, tenant: &'a str, id: &'a str) -> Agreement<'a, BuildPermit> {
        Box::pin(async move { Ok(Box::new(self.take_seat(tenant, id).await?) as BuildPermit) })
    }

    fn commit<'a>(&'a self, sandbox: &'a ManagedSandbox) -> Agreement<'a> {
        Box::pin(async move {
            let Some(owned) = self.owned.get(&sandbox.id) else {
                // It has ended and been dealt with, or else it has left.
                return if self.context.sandboxes.get(&sandbox.id).is_some() {
                    Err(ApiError::moved())
                } else {
                    Ok(())
                };
            };
            owned.commit().await.map_err(|error| match error {
                Error::Store(_) | Error::Kubernetes { .. } => {
                    let ApiError { status, message, .. } = error.into();
                    ApiError::new(
                        status,
                        format!("it is done on the sandbox's node, but would be lost with that: {message}"),
                    )
                }
                error => error.into(),
            })
        })
    }

    fn publish<'a>(&'a self, names: &'a [String]) -> Agreement<'a> {
        Box::pin(async move { Ok(self.catalog.publish(names).await?) })
    }

    fn list_others<'a>(
        &'a self,
        tenant: &'a str,
        listing: &'a Listing,
    ) -> Agreement<'a, Vec<(String, Value)>> {
        Box::pin(async move {
            self.context.catch_up().await;
            let mut objects = self.context.sandboxes.filter(|object| object.spec.tenant == tenant);
            objects.retain(|object| self.owned.get(&object.name).is_none());
            Ok(summary::list(&self.context, objects, listing).await?)
        })
    }

    fn deliver_secrets<'a>(&'a self, tenant: &'a str) -> Agreement<'a> {
        super::records::deliver_secrets(&self.context, tenant).boxed()
    }

    fn paused_elsewhere(&self, tenant: &str) -> usize {
        let counts = |spec: &SandboxSpec| {
            spec.tenant == tenant && (spec.state == State::Paused || spec.pauses_on_expiry)
        };
        self.context
            .sandboxes
            .filter(|object| counts(&object.spec) && !self.context.is_own(&object.spec.server))
            .len()
    }
}
