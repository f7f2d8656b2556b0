//! Base snapshots: snapshots of VMs that have only booted, kept in the cache.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use thawbox_chain::StoredLayer;
use thawbox_guest_protocol::agent::{Bytes, Exec, Mount, MountMode, Op, Reply, S3Mount};
use thawbox_protocol::monitor::{Command, VolumeSpec};
use thawbox_snapshot::{BLOCK_PAGES, Manifest, WorkingSet, Workload};
use thawbox_store::{Blob, Cache, Digest, IoContext};
use tokio::time::timeout;
use tracing::warn;

use crate::{
    BootSpec, Console, Error, InstanceConfig, MonitorLauncher, Preload, SaveKind, Snapshot, Vm,
    spawn_blocking, tenant_image,
};

const KIND: &str = "base-snapshot";
/// Commands that run before a base snapshot is saved, so that the guest's caches hold what they need, and again
/// in a clone, to record a working set for the programs whose names begin as given.
pub const WARMUP_COMMANDS: [(&str, &[&str]); 2] =
    [("", &["sh", "-c", "/bin/echo ready"]), ("python", &["python3", "-c", "print('ready')"])];
/// How many more commands show where a guest takes its next memory from.
const EXTRA_WARMUP_RUNS: usize = 3;
/// A booted guest has work left to timers, which every clone would repeat. Above all, it reports its free memory
/// in up to 17 passes, two seconds apart. So its clock is advanced this many times.
const CLOCK_ADVANCES: u32 = 24;
const CLOCK_ADVANCE: Duration = Duration::from_millis(2500);
/// How long the guest runs between two pings, for the timers that have become due.
const TIMER_PAUSE: Duration = Duration::from_millis(5);

/// A base snapshot in the cache.
pub struct BaseSnapshot {
    /// What to restore.
    pub snapshot: Snapshot,
    /// Whether it had to be built just now, by this process or by one that it waited for.
    pub is_new: bool,
    key: Digest,
    cache: Cache,
}

impl BaseSnapshot {
    /// The base snapshot for `spec`. If it is missing or damaged, one of the processes that ask builds it.
    pub async fn provide(
        launcher: &MonitorLauncher,
        spec: &BootSpec,
        console: &Console,
    ) -> Result<Self, Error> {
        let key = spec.key(launcher).await?;
        let cache = launcher.cache.clone();
        if let Some(snapshot) = open(&cache, &key) {
            return Ok(Self { snapshot, is_new: false, key, cache });
        }
        let locker = cache.clone();
        let progress = launcher.progress.clone();
        let lock = spawn_blocking(move || locker.lock(KIND, &key, &*progress)).await?;
        if let Some(snapshot) = open(&cache, &key) {
            return Ok(Self { snapshot, is_new: true, key, cache });
        }
        (launcher.progress)("booting once to build a base snapshot for this kind of sandbox");
        let snapshot = Box::pin(build(launcher, spec, lock.work_folder()?, console)).await?;
        Self::install(&cache, &key, &snapshot.manifest)?;
        Ok(Self { snapshot, is_new: true, key, cache })
    }

    /// Makes `manifest`, whose files are in `cache`, the base snapshot for `key`.
    pub fn install(cache: &Cache, key: &Digest, manifest: &Manifest) -> Result<(), Error> {
        let mut file = cache.blobs().new_file()?;
        file.write_all(&manifest.encode()).io_context("write", cache.blobs().folder())?;
        cache.set(KIND, key, &cache.blobs().add(file)?.digest)?;
        prune_cache(cache);
        Ok(())
    }

    /// The base snapshots in `cache`, each with its key.
    pub fn all(cache: &Cache) -> Vec<(Digest, Manifest)> {
        let entries = fs::read_dir(cache.folder().join(KIND)).into_iter().flatten().flatten();
        let keys = entries.filter_map(|entry| Digest::parse(entry.file_name().to_str()?));
        keys.filter_map(|key| Some((key, read_manifest(&cache.get(KIND, &key)?)?))).collect()
    }

    /// Forgets the base snapshots of an image, and the cache's copies of it.
    pub fn forget_image(cache: &Cache, image: &Digest) {
        let manifest = |product: &Digest| read_manifest(&cache.blobs().open(product).ok()?);
        cache.forget_if(KIND, |product| manifest(product).is_some_and(|manifest| manifest.image == *image));
        remove_file(&cache.blobs().path(image));
        tenant_image::forget(cache, image);
        prune_cache(cache);
    }

    /// Forgets a base snapshot that has proved damaged, so that the next start builds it again.
    pub fn discard(&self) {
        // Another process may have replaced it already.
        if self.cache.product(KIND, &self.key) == Some(Digest::of(&self.snapshot.manifest.encode())) {
            self.cache.forget(KIND, &self.key);
        }
        // The empty disk would otherwise go into the next base snapshot too.
        for layer in &self.snapshot.disk {
            if let StoredLayer::Whole(blob) = layer
                && thawbox_snapshot::Layer::verify(blob).is_err()
            {
                remove_file(&blob.path);
            }
        }
    }
}

fn open(cache: &Cache, key: &Digest) -> Option<Snapshot> {
    let snapshot = Snapshot::open(read_manifest(&cache.get(KIND, key)?)?, &cache.blobs());
    snapshot.inspect_err(|error| warn!(%error, "cannot open a base snapshot")).ok().map(Snapshot::into_base)
}

fn remove_file(path: &Path) {
    if let Err(error) = fs::remove_file(path).io_context("remove", path)
        && !error.is_not_found()
    {
        warn!("{error}");
    }
}

fn read_manifest(blob: &Blob) -> Option<Manifest> {
    let read =
        || Manifest::decode(&fs::read(&blob.path).io_context("read", &blob.path)?, &blob.path.display());
    read().inspect_err(|error| warn!(%error, "cannot read a base snapshot's manifest")).ok()
}

/// Removes from the cache what no recent entry needs.
pub fn prune_cache(cache: &Cache) {
    cache.prune(|kind, product| {
        let manifest = (kind == KIND).then(|| read_manifest(&cache.blobs().open(product).ok()?)).flatten();
        manifest.map_or_else(BTreeSet::new, |manifest| manifest.files().copied().collect())
    });
}

/// Readies a guest that has just booted for being saved and cloned. Returns the warm-up commands that it has.
pub async fn settle(
    vm: &mut Vm,
    limit: Duration,
) -> Result<Vec<(&'static str, &'static [&'static str])>, Error> {
    let mut warmups = Vec::new();
    for (program, argv) in WARMUP_COMMANDS {
        // An image need not have these programs, but even a failed start is worth recording.
        if run_warmup(vm, argv, limit).await? || program.is_empty() {
            warmups.push((program, argv));
        }
    }
    vm.ask(Op::PrepareSnapshot).await?;
    drain_boot_timers(vm).await?;
    vm.initialise_again();
    Ok(warmups)
}

async fn build(
    launcher: &MonitorLauncher,
    spec: &BootSpec,
    empty: &Path,
    console: &Console,
) -> Result<Snapshot, Error> {
    let instance = InstanceConfig { hostname: "base".into(), sudo: true, ..InstanceConfig::default() };
    let mut original = spec.boot(launcher, &instance, console).await?;
    let warmups = settle(&mut original, spec.boot_timeout).await?;
    let mut snapshot = original.save(&launcher.cache.blobs(), SaveKind::Pause).await?.into_base();
    drop(original);

    let mut working_sets = Vec::new();
    for &(program, argv) in &warmups {
        let clone = snapshot.restore(launcher, None, Preload::Record, &instance, console).await?;
        run_warmup(&clone, argv, spec.boot_timeout).await?;
        working_sets.push(clone.working_set(program).await?);
    }
    snapshot.manifest.working_sets.clone_from(&working_sets);

    // A guest at full speed allocates other pages.
    for (set, (program, argv)) in working_sets.iter_mut().zip(warmups) {
        let clone =
            snapshot.restore(launcher, None, Preload::Review(program.into()), &instance, console).await?;
        run_warmup(&clone, argv, spec.boot_timeout).await?;
        for run in clone.working_set(program).await?.written.runs() {
            set.written.add(run);
        }
        if program.is_empty() {
            for _ in 0..EXTRA_WARMUP_RUNS {
                run_warmup(&clone, argv, spec.boot_timeout).await?;
            }
            mark_later_blocks(set, &clone.working_set(program).await?);
        }
    }
    // A kernel or a host that cannot mount still gets a base snapshot. The cause is reported when a mount is asked for.
    match record_mounts(launcher, &snapshot, empty, spec.boot_timeout).await {
        Ok(extra) => {
            working_sets.extend(Vec::from_iter(working_sets.iter().map(|set| with_mounts(set, &extra))))
        }
        Err(error) => warn!(%error, "cannot record the working set of a start with mounts"),
    }
    snapshot.manifest.working_sets = working_sets;
    Ok(snapshot)
}

/// What a clone touches that has one of each kind of mount, and a certificate. All are dummies, and go with it.
async fn record_mounts(
    launcher: &MonitorLauncher,
    snapshot: &Snapshot,
    empty: &Path,
    limit: Duration,
) -> Result<WorkingSet, Error> {
    let name = || String::from("warmup");
    let volume = VolumeSpec {
        name: name(),
        folder: empty.canonicalize().io_context("locate", empty)?.as_path().into(),
        file: None,
        writable: false,
        quota: None,
        hidden: Vec::new(),
        read_only: Vec::new(),
    };
    let instance = InstanceConfig {
        hostname: name(),
        volumes: vec![volume],
        mounts: vec![Mount {
            volume: name(),
            file: None,
            target: Bytes::from("/volume"),
            mode: MountMode::ReadOnly,
        }],
        s3_mounts: vec![S3Mount { name: name(), target: Bytes::from("/prefix"), writable: true }],
        ..InstanceConfig::default()
    };
    let clone = snapshot.restore(launcher, None, Preload::Record, &instance, &Console::default()).await?;
    clone.ask_within(Op::InstallCa(name()), limit).await?;
    // Its answer shows that the S3 server has taken its mount.
    clone.ask_within(Op::Flush, limit).await?;
    clone.working_set("").await
}

fn with_mounts(plain: &WorkingSet, extra: &WorkingSet) -> WorkingSet {
    WorkingSet {
        workload: Workload { with_mounts: true, ..plain.workload.clone() },
        read: plain.read.union(&extra.read),
        written: plain.written.union(&extra.written),
        image: plain.image.union(&extra.image),
    }
}

/// Adds a page of each further block that `later` has written to, since a blank block with no page in the set
/// costs a clone a huge page at its first touch.
fn mark_later_blocks(set: &mut WorkingSet, later: &WorkingSet) {
    let touched = set.read.runs().chain(set.written.runs()).flatten();
    let mut blocks: BTreeSet<_> = touched.map(|page| page / BLOCK_PAGES).collect();
    for page in later.written.runs().flatten().filter(|page| blocks.insert(page / BLOCK_PAGES)) {
        set.read.add(page..page + 1);
    }
}

async fn drain_boot_timers(vm: &Vm) -> Result<(), Error> {
    for _ in 0..CLOCK_ADVANCES {
        vm.monitor.send(vec![Command::Pause, Command::SkipTime(CLOCK_ADVANCE), Command::Resume]).await?;
        // However slow the guest is, it gets time for its timers in proportion.
        for _ in 0..2 {
            tokio::time::sleep(TIMER_PAUSE).await;
            vm.ask(Op::Ping).await?;
        }
    }
    vm.ask(Op::PrepareSnapshot).await?;
    tokio::time::sleep(CLOCK_ADVANCES * TIMER_PAUSE).await;
    Ok(())
}

/// Runs a command to its end, and tells whether it could be started.
async fn run_warmup(vm: &Vm, argv: &[&str], limit: Duration) -> Result<bool, Error> {
    let argv = argv.iter().map(|argument| Bytes::from(*argument)).collect();
    let run = async {
        let mut channel = vm.request(Op::Exec(Exec { argv, ..Exec::default() })).await?;
        loop {
            match vm.reply(&mut channel).await {
                Ok(Reply::Exited(_)) => return Ok(true),
                Ok(_) => {}
                Err(Error::Refused(_)) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
    };
    timeout(limit, run).await.map_err(|_| vm.monitor.holds.cause().unwrap_or(Error::Unresponsive(limit)))?
}
