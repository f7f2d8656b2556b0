//! A whole build: its stages in order, and then the template's start.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use thawbox_api::config::{OrNone, Size};
use thawbox_api::{Config, Error};
use thawbox_client::snapshots::{Contents, HeldSnapshot};
use thawbox_protocol::lock;
use thawbox_rootfs::{ImageConfig, StartCommand};
use thawbox_snapshot::VmSize;
use thawbox_state::{BuildCache, CacheLock, PinnedRecord, SnapshotRecord};
use thawbox_store::Digest;
use thawbox_supervisor::Node;

use crate::machine::Machine;
use crate::recipe::Origin;
use crate::stage::{Built, StageBuilder};
use crate::{Base, Context, Failure, Line, Log, Place, Recipe, invalid, start};

/// How much one tenant's build cache may hold, unless a setting says otherwise.
pub const DEFAULT_CACHE_BYTES: u64 = 20 << 30;

/// A build that has yet to run.
pub struct Build {
    /// What to build.
    pub recipe: Recipe,
    /// What each of [`Recipe::bases`] stands for.
    pub bases: BTreeMap<String, Base>,
    /// Whose it is, its size and its network. It can have no volumes, S3 mounts or ports.
    pub config: Config,
    /// Where `COPY` takes files from.
    pub context: Option<Context>,
    /// For secret mounts, by id.
    pub secrets: BTreeMap<String, Vec<u8>>,
    /// Otherwise every step runs again.
    pub uses_cache: bool,
    /// The most that the tenant's cache holds afterwards.
    pub cache_bytes: u64,
}

/// What all stages of a build need.
pub(crate) struct Shared<'a> {
    pub node: Node,
    pub recipe: &'a Recipe,
    /// For the VMs.
    pub config: Config,
    pub size: VmSize,
    pub context: Option<&'a Context>,
    pub secrets: &'a BTreeMap<String, Vec<u8>>,
    pub cache: BuildCache,
    pub uses_cache: bool,
    pub cache_bytes: u64,
    pub log: Log<'a>,
    /// The bytes of all the variables that have been expanded.
    pub expanded: AtomicUsize,
    /// The bytes of all the layers that its steps have saved.
    saved: AtomicU64,
    /// The disks that it may still need.
    pinned: Mutex<Vec<PinnedRecord>>,
}

impl Build {
    /// A build with no context and no secrets, which uses the cache.
    pub fn new(recipe: Recipe, bases: BTreeMap<String, Base>, config: Config) -> Self {
        let secrets = BTreeMap::new();
        Self {
            recipe,
            bases,
            config,
            context: None,
            secrets,
            uses_cache: true,
            cache_bytes: DEFAULT_CACHE_BYTES,
        }
    }

    /// Runs it, and returns the template, which has no name yet. It can be cancelled.
    pub async fn run(&self, node: &Node, log: Log<'_>) -> Result<HeldSnapshot, Failure> {
        let failure = |cause| Failure::new(Place::Base, cause);
        let _caches = CacheLock::shared(&node.cache).await.map_err(failure)?;
        let shared = self.prepare(node, log).map_err(failure)?;
        let built = Box::pin(self.run_stages(&shared)).await;
        lock(&shared.pinned).clear();
        if let Err(error) = shared.cache.prune(self.cache_bytes) {
            (node.progress)(&format!("cannot prune the build cache: {error}"));
        }
        built
    }

    fn prepare<'a>(&'a self, node: &Node, log: Log<'a>) -> Result<Shared<'a>, Error> {
        let mut config = self.config.clone();
        let unfit = [
            ("volumes", !config.volumes.is_empty()),
            ("S3 mounts", !config.s3.mounts.is_empty()),
            ("ports", !config.network.ports.is_empty()),
            ("a sandbox's name", config.name.is_some()),
            ("an image or a snapshot beside its FROM", config.image.is_some() || config.from.is_some()),
        ];
        if let Some((what, _)) = unfit.into_iter().find(|(_, is_set)| *is_set) {
            return Err(invalid(format!("a build cannot have {what}")));
        }
        config.s3 = Default::default();
        config.lease = Some(OrNone(None));
        // A step's output can hold its secrets.
        config.audit.output = Some(Size(0));
        config.alerts.cpu.get_or_insert(OrNone(None));
        let spec = node.resolve(&config)?;
        Ok(Shared {
            node: node.clone(),
            recipe: &self.recipe,
            config: spec.config().clone(),
            size: spec.machine.size,
            context: self.context.as_ref(),
            secrets: &self.secrets,
            cache: BuildCache::new(&node.home, config.tenant.as_deref()),
            uses_cache: self.uses_cache,
            cache_bytes: self.cache_bytes,
            log,
            expanded: AtomicUsize::new(0),
            saved: AtomicU64::new(0),
            pinned: Mutex::default(),
        })
    }

    async fn run_stages(&self, shared: &Shared<'_>) -> Result<HeldSnapshot, Failure> {
        let mut built = BTreeMap::<usize, Built>::new();
        for index in self.recipe.needed_stages() {
            let stage = &self.recipe.stages[index];
            let first = match &stage.from {
                Origin::Stage(earlier) => built[earlier].clone(),
                Origin::Name(name) => {
                    (shared.log)(stage.place, Line::Step(&format!("FROM {name}")));
                    let provided = async { shared.fit(self.bases[name].provide(shared, stage.place).await?) };
                    let mut base =
                        Built::new(provided.await.map_err(|cause| Failure::new(stage.place, cause))?);
                    self.inherit_settings(&mut base.settings, &self.bases[name]);
                    base
                }
            };
            let result = StageBuilder::new(shared, &built, first).run(&stage.steps).await?;
            built.insert(index, result);
        }
        let (_, last) = built.pop_last().expect("a recipe has a stage");
        finalize(shared, last).await
    }

    /// Turns a base's settings into those that its stage begins with.
    fn inherit_settings(&self, settings: &mut ImageConfig, base: &Base) {
        if !self.recipe.keeps_base_settings {
            *settings = ImageConfig { env: std::mem::take(&mut settings.env), ..ImageConfig::default() };
        } else if !self.recipe.starts_at_home {
            // The template's commands must start where its steps did.
            let is_template = matches!(base, Base::Template(_));
            let is_like_default = settings.user.as_ref().is_none_or(|user| is_template && user == "user");
            settings.workdir.get_or_insert(if is_like_default { "/home/user" } else { "/" }.into());
        }
    }
}

impl Shared<'_> {
    /// The step with this key, if it is in the cache with all its files.
    pub async fn cached(&self, key: &Digest) -> Option<SnapshotRecord> {
        let record = self.cache.step(key)?;
        self.pin(&record).ok()?;
        self.node.open_snapshot(record.manifest.clone()).await.is_ok().then_some(record)
    }

    /// Puts a step in the cache, and keeps its files until the build ends.
    pub fn store_step(&self, key: &Digest, record: &SnapshotRecord) -> Result<(), Error> {
        self.pin(record)?;
        self.cache.store_step(key, record)
    }

    /// Fails once the layers that the steps have saved are more than the cache and one disk hold.
    pub fn count_saved(&self, layers: impl Iterator<Item = Digest>) -> Result<(), Error> {
        let blobs = self.node.home.blobs();
        let bytes = layers.map(|layer| blobs.path(&layer).metadata().map_or(0, |file| file.len())).sum();
        let limit = self.cache_bytes.saturating_add(self.size.disk);
        if self.saved.fetch_add(bytes, Ordering::Relaxed) + bytes > limit {
            return Err(invalid(format!(
                "its steps have written more than a build's limit of {}",
                Size(limit)
            )));
        }
        Ok(())
    }

    fn pin(&self, record: &SnapshotRecord) -> Result<(), Error> {
        self.cache.pin(record).map(|pinned| lock(&self.pinned).push(pinned))
    }

    /// Gives a base the build's size. A template keeps each of its own sizes that the build does not set.
    fn fit(&self, mut base: SnapshotRecord) -> Result<SnapshotRecord, Error> {
        let own = if base.manifest.disk.is_empty() { self.size } else { base.manifest.size };
        if self.config.disk.is_some() && own.disk != self.size.disk {
            return Err(invalid(format!("the template's disk of {} cannot be resized", Size(own.disk))));
        }
        base.manifest.size = VmSize {
            cpus: self.config.cpus.map_or(own.cpus, |_| self.size.cpus),
            memory: self.config.memory.map_or(own.memory, |_| self.size.memory),
            disk: own.disk,
        };
        Ok(base)
    }
}

/// Boots the last disk, starts what is to run, and saves it all.
async fn finalize(build: &Shared<'_>, last: Built) -> Result<HeldSnapshot, Failure> {
    let failed = |cause| Failure::new(Place::Finalize, cause);
    let Built { mut disk, mut settings, shell, .. } = last;
    let Recipe { start, ready, .. } = build.recipe;
    if start.is_some() || ready.is_some() {
        let ImageConfig { user, workdir, .. } = settings.clone();
        let argv = |line: &Option<String>| {
            line.iter().flat_map(|line| shell.iter().chain([line])).cloned().collect()
        };
        let own = StartCommand { argv: argv(start), ready: argv(ready), user, workdir };
        let inherited = settings.start.take().filter(|_| start.is_none());
        settings.start =
            Some(inherited.map_or(own.clone(), |inherited| StartCommand { ready: own.ready, ..inherited }));
    }
    (build.log)(Place::Finalize, Line::Step("starting the template"));
    disk.meta.settings = ImageConfig::default();
    let machine = Machine::boot(&build.node, &build.config, &disk, true).await.map_err(failed)?;
    start::run(&machine.client, &settings, build.log).await?;
    (build.log)(Place::Finalize, Line::Step("saving the template"));
    let mut template = HeldSnapshot::save(&machine.client, Contents::Whole).await.map_err(failed)?;
    start::apply(&mut template.record.meta, settings);
    machine.stop().await.map_err(failed)?;
    Ok(template)
}
