//! The tenants' builds of templates. They run in the server's process, and end with it.

pub mod job;
pub mod uploads;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use job::{Job, Status};
use thawbox_api::Config;
use thawbox_api::config::vm_size;
use thawbox_api::id::random_hex;
use thawbox_builder::e2b::{self, ApiStep};
use thawbox_builder::{Base, Build, BuiltIn, Place};
use thawbox_client::snapshots::Visibility;
use thawbox_protocol::lock;
use thawbox_rootfs::Login;
use thawbox_state::BuildCache;
use thawbox_supervisor::Node;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uploads::Uploads;

use crate::error::ApiError;
use crate::sandboxes::SandboxManager;
use crate::sandboxes::capacity::Capacity;
use crate::tenants::{DEFAULT, Source, as_uuid, untagged};
use crate::time;

/// How many of each tenant's builds are remembered, beside those that run.
const MAX_JOBS: usize = 32;
/// What E2B's clients build on if they are given nothing else.
const E2B_BASE: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];

pub struct Builds {
    pub uploads: Uploads,
    node: Node,
    sandboxes: Arc<SandboxManager>,
    /// By tenant, oldest first.
    jobs: Mutex<BTreeMap<String, VecDeque<Arc<Job>>>>,
    running: Capacity,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

/// What a client wants built.
pub struct Order {
    pub from: Foundation,
    pub steps: Vec<ApiStep>,
    pub start: Option<String>,
    pub ready: Option<String>,
    pub is_forced: bool,
}

pub enum Foundation {
    Image(String, Login),
    Template(String),
}

impl Builds {
    pub fn new(sandboxes: &Arc<SandboxManager>) -> Self {
        Self {
            uploads: Uploads::new(&sandboxes.tenants.signing_key),
            node: sandboxes.tracker.node.clone(),
            sandboxes: sandboxes.clone(),
            jobs: Mutex::default(),
            running: Capacity::unlimited(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        }
    }

    pub fn cache(&self, tenant: &str) -> BuildCache {
        BuildCache::new(&self.node.home, Some(tenant).filter(|tenant| *tenant != DEFAULT))
    }

    /// Makes a build that waits for its files and its steps.
    pub fn create(
        &self,
        tenant: &str,
        template: &str,
        tags: Vec<String>,
        config: Config,
    ) -> Result<Arc<Job>, ApiError> {
        let job = Arc::new(Job::new(as_uuid(&random_hex(16)?), tenant, template, tags, config));
        // It would otherwise fail only at its end.
        job.names()
            .iter()
            .map(|name| self.sandboxes.reserve_name(tenant, name))
            .collect::<Result<Vec<_>, _>>()?;
        let mut jobs = lock(&self.jobs);
        let own = jobs.entry(tenant.into()).or_default();
        let oldest = own.iter().position(|job| job.progress().status != Status::Building);
        if let Some(index) = oldest.filter(|_| own.len() >= MAX_JOBS) {
            own.remove(index);
        }
        own.push_back(job.clone());
        Ok(job)
    }

    /// The tenant's builds that are remembered, oldest first.
    pub fn of_tenant(&self, tenant: &str) -> Vec<Arc<Job>> {
        lock(&self.jobs).get(tenant).into_iter().flatten().cloned().collect()
    }

    pub fn count_running(&self) -> usize {
        self.tasks.len()
    }

    /// Forgets the builds of a template that do not run, and says whether there were any.
    pub fn forget(&self, tenant: &str, template: &str) -> bool {
        let mut jobs = lock(&self.jobs);
        let own = jobs.entry(tenant.into()).or_default();
        let before = own.len();
        own.retain(|job| job.template != template || job.progress().status == Status::Building);
        own.len() < before
    }

    /// Runs a build in the background. It counts as one of the tenant's running sandboxes.
    pub async fn start(self: &Arc<Self>, job: Arc<Job>, order: Order) -> Result<(), ApiError> {
        let ceiling = self.sandboxes.tenants.ceiling(&job.tenant);
        let most = ceiling.builds();
        let own = self.running.take(&job.tenant, Some(most), 0);
        let own = own.map_err(|_| ApiError::full(format!("you may run at most {most} builds at once")))?;
        let here = self.sandboxes.launcher.running_permit(&job.tenant, vm_size(&job.config).memory)?;
        let permits =
            (own, here, self.sandboxes.tracker.coordinator.admit_build(&job.tenant, &job.id).await?);
        {
            let mut progress = job.progress();
            if progress.status != Status::Waiting {
                return Err(ApiError::conflict("that build has been started already"));
            }
            progress.status = Status::Building;
            progress.updated = time::now();
        }
        let builds = self.clone();
        self.tasks.spawn(async move {
            let began = Instant::now();
            let limit = ceiling.build_time();
            let outcome = tokio::select! {
                outcome = Box::pin(builds.run(&job, order)) => outcome,
                () = tokio::time::sleep(limit) => {
                    Err((Place::Finalize, format!("the build took longer than its limit of {} s", limit.as_secs())))
                }
                () = builds.stopping.cancelled() => Err((Place::Finalize, ApiError::draining().message)),
            };
            if let Err(error) = builds.cache(&job.tenant).prune(ceiling.build_cache()) {
                tracing::warn!(%error, "build_cache_not_pruned");
            }
            drop(permits);
            tracing::info!(tenant = job.tenant, template = job.template, build = job.id, ok = outcome.is_ok(), "built");
            builds.sandboxes.tracker.metrics.note_build(if outcome.is_ok() { "ready" } else { "error" }, began.elapsed());
            job.finish(outcome);
        });
        Ok(())
    }

    async fn run(
        &self,
        job: &Job,
        Order { from, steps, start, ready, is_forced }: Order,
    ) -> Result<(), (Place, String)> {
        let at = |place| move |error: ApiError| (place, error.message);
        let (Foundation::Image(name, _) | Foundation::Template(name)) = &from;
        self.provide_built_in(&job.tenant, name).await.map_err(at(Place::Base))?;
        let base = self.base(&job.tenant, &from).map_err(at(Place::Base))?;
        let mut recipe = e2b::recipe(name, matches!(base, Base::Template(_)), &steps, &job.config)
            .map_err(job::describe)?;
        recipe.start = start;
        recipe.ready = ready;
        let build = Build {
            uses_cache: !is_forced,
            cache_bytes: self.sandboxes.tenants.ceiling(&job.tenant).build_cache(),
            ..Build::new(recipe, [(name.clone(), base)].into(), job.config.clone())
        };
        let mut template =
            build.run(&self.node, &|place, line| job.log(place, line)).await.map_err(job::describe)?;
        template.record.meta.build = Some(job.id.clone());
        let reserved = job.names().into_iter().map(|name| self.sandboxes.reserve_name(&job.tenant, &name));
        let (names, _permits): (Vec<_>, Vec<_>) =
            reserved.collect::<Result<_, _>>().map_err(at(Place::Finalize))?;
        let stored = template.store(&self.node, &names, true, Visibility::Private).await;
        stored.map_err(ApiError::from).map_err(at(Place::Finalize))?;
        self.sandboxes.tracker.coordinator.publish(&names).await.map_err(at(Place::Finalize))
    }

    /// A tenant can name what it could start a sandbox from, and what is in the registries that it may pull from.
    fn base(&self, tenant: &str, from: &Foundation) -> Result<Base, ApiError> {
        let tenants = &self.sandboxes.tenants;
        let source = match from {
            Foundation::Template(name) => tenants.templates(tenant).find(name)?,
            Foundation::Image(name, _) if self.node.images().exists(name).unwrap_or(false) => {
                Source::Image(name.clone())
            }
            Foundation::Image(name, _) if E2B_BASE.contains(&&**name) || name == "default" => {
                Source::Configured
            }
            Foundation::Image(name, login) => {
                let registry = thawbox_rootfs::registry_of(name);
                let registry = registry
                    .ok_or_else(|| ApiError::invalid(format!("{name:?} is not the name of an image")))?;
                if !tenants.may_pull_from(tenant, &registry) {
                    return Err(ApiError::forbidden(format!(
                        "the server's settings allow no pulls from {registry}; its `--registry {registry}` would"
                    )));
                }
                return Ok(Base::Registry(name.clone(), login.clone()));
            }
        };
        Ok(match if source == Source::Configured { tenants.configured_source(tenant) } else { source } {
            Source::Snapshot(name) => Base::Template(name),
            Source::Image(name) => Base::Image(name),
            Source::Configured => unreachable!("the settings name an image or a snapshot"),
        })
    }

    /// Builds a built-in template, if `template` is one and means nothing else to the tenant.
    pub async fn provide_built_in(&self, tenant: &str, template: &str) -> Result<(), ApiError> {
        let tenants = &self.sandboxes.tenants;
        let is_missing = || tenants.templates(tenant).find(template).is_err();
        let Some(template) = BuiltIn::named(untagged(template)).filter(|_| is_missing()) else {
            return Ok(());
        };
        let mut config = tenants.build_config(DEFAULT, None, None)?;
        config.tenant = (tenant != DEFAULT).then(|| tenant.into());
        let built =
            self.sandboxes.launcher.draining.run_until_cancelled(template.provide(&self.node, &config));
        built.await.ok_or_else(ApiError::draining)?.map_err(|error| ApiError::logged(&error))
    }

    /// Ends the builds that run, and waits until their VMs are gone.
    pub async fn cancel_all(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
