//! Templates: snapshots of machines that have only booted, kept in the cache.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use thawbox_protocol::agent::{Bytes, Exec, Mount, MountMode, Op, Prefix, Reply};
use thawbox_protocol::monitor::{Command, Job, Preload, Share};
use thawbox_snapshot::{BLOCK_PAGES, Manifest, Pages, WorkingSet};
use thawbox_store::{Blob, Cache, Digest, IoContext};
use tokio::time::timeout;

use crate::{After, Blueprint, Console, Error, Identity, Machine, Monitor, Platform, Snapshot, unblock};

const KIND: &str = "template";
/// Commands that run before a template is saved, so that the guest's caches hold what they need, and again
/// in a clone, to record a working set for the programs whose names begin as given.
pub const REHEARSALS: [(&str, &[&str]); 2] =
    [("", &["sh", "-c", "/bin/echo ready"]), ("python", &["python3", "-c", "print('ready')"])];
/// Begins the names of the working sets that also cover mounting, and trusting a certificate.
const EQUIPPED: &str = "/";
/// How many more commands show where a guest takes its next memory from.
const ENCORES: usize = 3;
/// A booted guest has work left to timers, which every clone would repeat. Above all, it reports its free memory
/// in up to 17 passes, two seconds apart. So its clock is moved on this often, by this much, with this pause.
const AGEING: (u32, Duration, Duration) = (24, Duration::from_millis(2500), Duration::from_millis(5));

/// A template in the cache.
pub struct Template {
    /// What to restore.
    pub snapshot: Snapshot,
    /// Whether it had to be built just now, by this process or by one that it waited for.
    pub is_new: bool,
    key: Digest,
    cache: Cache,
}

impl Template {
    /// The template for `blueprint`. If it is missing or damaged, one of the processes that ask builds it.
    pub async fn provide(
        platform: &Platform,
        blueprint: &Blueprint,
        console: &Console,
    ) -> Result<Self, Error> {
        let (key, cache) = (blueprint.key(platform).await?, platform.cache.clone());
        if let Some(snapshot) = open(&cache, &key) {
            return Ok(Self { snapshot, is_new: false, key, cache });
        }
        let (locker, progress) = (cache.clone(), platform.progress.clone());
        let lock = unblock(move || locker.lock(KIND, &key, &*progress)).await?;
        if let Some(snapshot) = open(&cache, &key) {
            return Ok(Self { snapshot, is_new: true, key, cache });
        }
        (platform.progress)("booting once to build a template for this kind of sandbox");
        let snapshot = Box::pin(build(platform, blueprint, lock.work_folder()?, console)).await?;
        let mut draft = cache.blobs().draft()?;
        draft.write_all(&snapshot.manifest.encode()).doing("write", cache.blobs().folder())?;
        cache.set(KIND, &key, &cache.blobs().add(draft)?.digest)?;
        prune_cache(&cache);
        Ok(Self { snapshot, is_new: true, key, cache })
    }

    /// What to load for a guest that will run `program`, after it has mounted something or been given a
    /// certificate if it `is_equipped`.
    pub fn preload(program: &str, is_equipped: bool) -> Preload {
        Preload::For([if is_equipped { EQUIPPED } else { "" }, program].concat())
    }

    /// Forgets the templates of an image, and the cache's link to it.
    pub fn forget_image(cache: &Cache, image: &Digest) {
        let manifest = |product: &Digest| read_manifest(&cache.blobs().open(product).ok()?);
        cache.forget_if(KIND, |product| manifest(product).is_some_and(|manifest| manifest.image == *image));
        let _ = fs::remove_file(cache.blobs().path(image));
        prune_cache(cache);
    }

    /// Forgets a template that has proved damaged, so that the next start builds it again.
    pub fn discard(&self) {
        // Another process may have replaced it already.
        if self.cache.product(KIND, &self.key) == Some(Digest::of(&self.snapshot.manifest.encode())) {
            self.cache.forget(KIND, &self.key);
        }
        // The empty disk would otherwise go into the next template too.
        for layer in self.snapshot.disk.iter().filter(|layer| thawbox_snapshot::Layer::verify(layer).is_err())
        {
            let _ = fs::remove_file(&layer.path);
        }
    }
}

fn open(cache: &Cache, key: &Digest) -> Option<Snapshot> {
    Snapshot::open(read_manifest(&cache.get(KIND, key)?)?, &cache.blobs()).ok()
}

fn read_manifest(blob: &Blob) -> Option<Manifest> {
    Manifest::decode(&fs::read(&blob.path).ok()?, &KIND).ok()
}

/// Removes from the cache what no recent entry needs.
pub fn prune_cache(cache: &Cache) {
    cache.prune(|kind, product| {
        let manifest = (kind == KIND).then(|| read_manifest(&cache.blobs().open(product).ok()?)).flatten();
        manifest.map_or_else(BTreeSet::new, |manifest| manifest.files().copied().collect())
    });
}

async fn build(
    platform: &Platform,
    blueprint: &Blueprint,
    empty: &Path,
    console: &Console,
) -> Result<Snapshot, Error> {
    let identity = Identity { hostname: "template".into(), sudo: true, ..Identity::default() };
    let original = blueprint.boot(platform, &identity, console).await?;
    let mut rehearsals = Vec::new();
    for (program, argv) in REHEARSALS {
        // An image need not have these programs, but even a failed start is worth recording.
        if rehearse(&original, argv, blueprint.patience).await? || program.is_empty() {
            rehearsals.push((program, argv));
        }
    }
    original.ask(Op::Settle).await?;
    age(&original).await?;
    let mut snapshot = original.save(&platform.cache.blobs(), After::Stay).await?;
    drop(original);

    let mut working_sets = Vec::new();
    for &(program, argv) in &rehearsals {
        let clone = snapshot.restore(platform, None, Preload::Record, &identity, console).await?;
        rehearse(&clone, argv, blueprint.patience).await?;
        working_sets.push(clone.working_set(program).await?);
    }
    revise(platform, &mut snapshot, working_sets.clone()).await?;

    // A recording cannot see a write that is undone again, and a guest at full speed allocates other pages.
    for (set, (program, argv)) in working_sets.iter_mut().zip(rehearsals) {
        let clone =
            snapshot.restore(platform, None, Preload::Review(program.into()), &identity, console).await?;
        rehearse(&clone, argv, blueprint.patience).await?;
        clone.working_set(program).await?.written.runs().for_each(|run| set.written.add(run));
        if program.is_empty() {
            for _ in 0..ENCORES {
                rehearse(&clone, argv, blueprint.patience).await?;
            }
            claim_blocks(set, &clone.working_set(program).await?);
        }
    }
    // A kernel or a host that cannot mount still gets a template. The cause is reported when a mount is asked for.
    if let Ok(extra) = record_equipped(platform, &snapshot, empty, blueprint.patience).await {
        working_sets.extend(Vec::from_iter(working_sets.iter().map(|set| equipped(set, &extra))));
    }
    revise(platform, &mut snapshot, working_sets).await?;
    Ok(snapshot)
}

/// What a clone touches that has one of each kind of mount, and a certificate. All are dummies, and go with it.
async fn record_equipped(
    platform: &Platform,
    snapshot: &Snapshot,
    empty: &Path,
    patience: Duration,
) -> Result<WorkingSet, Error> {
    let name = || String::from("rehearsal");
    let share = Share {
        name: name(),
        folder: empty.canonicalize().doing("locate", empty)?.as_path().into(),
        file: None,
        writable: false,
        quota: None,
        hidden: Vec::new(),
        read_only: Vec::new(),
    };
    let identity = Identity {
        hostname: name(),
        shares: vec![share],
        mounts: vec![Mount {
            share: name(),
            file: None,
            target: Bytes::from("/volume"),
            mode: MountMode::ReadOnly,
        }],
        prefixes: vec![Prefix { name: name(), target: Bytes::from("/prefix"), writable: true }],
        ..Identity::default()
    };
    let clone = snapshot.restore(platform, None, Preload::Record, &identity, &Console::default()).await?;
    clone.ask_within(Op::Trust(name()), patience).await?;
    // Its answer shows that the S3 server has taken its mount.
    clone.ask_within(Op::Flush, patience).await?;
    clone.working_set("").await
}

fn equipped(plain: &WorkingSet, extra: &WorkingSet) -> WorkingSet {
    let both = |one: &Pages, other: &Pages| one.runs().chain(other.runs()).collect();
    WorkingSet {
        program: format!("{EQUIPPED}{}", plain.program),
        read: both(&plain.read, &extra.read),
        written: both(&plain.written, &extra.written),
        image: both(&plain.image, &extra.image),
    }
}

/// Adds a page of each further block that `later` has written to, so that the block is staged. In a blank one,
/// the first page that a clone touches would cost it a huge page.
fn claim_blocks(set: &mut WorkingSet, later: &WorkingSet) {
    let touched = set.read.runs().chain(set.written.runs()).flatten();
    let mut blocks: BTreeSet<_> = touched.map(|page| page / BLOCK_PAGES).collect();
    for page in later.written.runs().flatten().filter(|page| blocks.insert(page / BLOCK_PAGES)) {
        set.read.add(page..page + 1);
    }
}

async fn age(machine: &Machine) -> Result<(), Error> {
    let (steps, leap, pause) = AGEING;
    for _ in 0..steps {
        machine.monitor.order(&[Command::Pause, Command::SkipTime(leap), Command::Resume]).await?;
        // However slow the guest is, it gets time for its timers in proportion.
        for _ in 0..2 {
            tokio::time::sleep(pause).await;
            machine.ask(Op::Ping).await?;
        }
    }
    machine.ask(Op::Settle).await?;
    tokio::time::sleep(steps * pause).await;
    Ok(())
}

/// Replaces the working sets, and drops what was staged for the old ones.
async fn revise(platform: &Platform, snapshot: &mut Snapshot, sets: Vec<WorkingSet>) -> Result<(), Error> {
    Monitor::errand(platform, &Job::Unstage(snapshot.manifest.encode().into())).await?;
    snapshot.manifest.working_sets = sets;
    Ok(())
}

/// Runs a command to its end, and tells whether it could be started.
async fn rehearse(machine: &Machine, argv: &[&str], patience: Duration) -> Result<bool, Error> {
    let argv = argv.iter().map(|argument| Bytes::from(*argument)).collect();
    let run = async {
        let mut channel = machine.request(Op::Exec(Exec { argv, ..Exec::default() })).await?;
        loop {
            match machine.reply(&mut channel).await {
                Ok(Reply::Exited(_)) => return Ok(true),
                Ok(_) => {}
                Err(Error::Refused(_)) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
    };
    timeout(patience, run).await.map_err(|_| Error::Unresponsive(patience))?
}
