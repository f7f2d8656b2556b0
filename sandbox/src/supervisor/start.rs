//! Gives a new sandbox its folder, its log and its machine.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde_json::json;
use thawbox_audit::{CREATE, FORMAT, Source};
use thawbox_machine::{Console, Machine, Platform, Snapshot, unblock};
use thawbox_protocol::agent::Op;
use thawbox_protocol::jail::Layer;
use thawbox_protocol::text::printable;
use thawbox_snapshot::Shape;
use thawbox_store::IoContext;

use super::maker::{Maker, Started};
use super::{Image, Journal, Spare, Supervisor, Wiring};
use crate::config::DEFAULT_IMAGE;
use crate::shelf::Shelf;
use crate::state::{self, Entry, Label, Notes, Record};
use crate::{Accel, Config, Error, Host, MemoryBackend};

/// How a sandbox was started.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Start {
    /// Whether a kernel had to boot first: for this sandbox, or for its template.
    pub cold: bool,
    /// How its memory arrives, unless it was booted.
    pub memory_backend: Option<MemoryBackend>,
    /// What runs it. It is never [`Accel::Auto`].
    pub accel: Accel,
    /// How long it took to find or build the kernel, the image and the template.
    pub prepare: Duration,
    /// How long it then took to spawn the monitor, and to restore or boot the guest.
    pub machine: Duration,
}

/// What a sandbox starts from.
pub enum Origin {
    /// A kernel, a template or a saved snapshot, as the settings say.
    Settings(Box<Config>),
    /// A save of another sandbox. Whoever asked for it keeps the library pinned.
    Fork(Box<Record>),
    /// The paused sandbox with this id or name, with other settings if there are any. Those have been admitted.
    Paused(String, Option<Box<Config>>),
    /// A guest that runs already, with settings that it fits.
    Spare(Box<Spare>, Box<Config>),
}

/// A sandbox's folder.
enum Place {
    New(String),
    Kept(Entry),
}

/// A start that is under way.
struct Launch<'a> {
    host: &'a Host,
    config: Config,
    wiring: Wiring,
    journal: Arc<Journal>,
    platform: Platform,
    entry: Entry,
    label: Label,
    /// The name of the first program that will run, if that is known.
    program: &'a str,
    began: Instant,
}

/// Starts a sandbox that this process supervises. It is woken by the first request to its agent.
///
/// The future is large. Every caller would copy it on its stack, whose pages a supervisor then keeps.
#[inline(never)]
pub fn start(
    host: &Host,
    origin: Origin,
    program: &str,
) -> impl Future<Output = Result<Arc<Supervisor>, Error>> {
    Box::pin(start_unboxed(host, origin, program))
}

async fn start_unboxed(host: &Host, origin: Origin, program: &str) -> Result<Arc<Supervisor>, Error> {
    let began = Instant::now();
    let launch = |config: Config, shape, image: &str, place| {
        Launch::new(host, config, shape, image, place, program, began)
    };
    let new = || state::new_id().map(Place::New);
    let launch_image = |config: &Config, place| {
        let config = host.admit(config)?;
        let (shape, image) = (config.shape(), config.image.clone().unwrap_or(DEFAULT_IMAGE.into()));
        launch(config, shape, &image, place)
    };
    let (launch, started) = match origin {
        Origin::Settings(config) if config.from.is_none() => {
            let launch = launch_image(&config, new()?)?;
            let started = launch.maker().fresh(&launch.console()?).await?;
            (launch, started)
        }
        Origin::Spare(spare, config) => {
            let launch = launch_image(&config, Place::New(spare.id.clone()))?;
            let started = spare.adopt(&launch.config);
            (launch, started)
        }
        Origin::Settings(config) => {
            let config = host.admit(&config)?;
            let _pin = host.library().pin().await?;
            let from = config.from.as_deref().unwrap_or_default();
            let shelf = Shelf::is_url(from).then(|| Shelf::new(host, from, &config.s3)).transpose()?;
            let record = match shelf.clone() {
                Some(shelf) => unblock(move || shelf.record()).await?,
                None => host.library().load(from)?,
            };
            let (shape, image) = (record.manifest.shape, &record.notes.image);
            if !record.notes.admits(&config) {
                return Err(Error::OtherUser(config.from.unwrap_or_default()));
            }
            config.check_against(shape, image)?;
            let launch = launch(config.or(record.notes.config.clone()), shape, image, new()?)?;
            let started = match shelf {
                Some(shelf) => launch.restore_from(shelf, &record).await?,
                None => launch.restore(&record).await?,
            };
            (launch, started)
        }
        Origin::Fork(record) => {
            let mut config = Config { name: None, console: None, ..record.notes.config.clone() };
            config.network.ports.clear();
            let launch = launch(config, record.manifest.shape, &record.notes.image, new()?)?;
            let started = launch.restore(&record).await?;
            (launch, started)
        }
        Origin::Paused(key, config) => {
            let folder = host.registry().find(&key)?;
            let not_paused = || Error::NotPaused(folder.id.clone());
            let entry = host.registry().reclaim(&folder)?.ok_or_else(not_paused)?;
            let _pin = host.library().pin().await?;
            let record = folder.paused_record()?.ok_or_else(not_paused)?;
            let notes = &record.notes;
            let config = config.map_or_else(|| notes.config.clone(), |config| notes.revised(*config));
            let launch = launch(config, record.manifest.shape, &record.notes.image, Place::Kept(entry))?;
            let started = launch.restore(&record).await?;
            // The record is all there is of the sandbox, until the guest has shown that it runs.
            started.machine.ask(Op::Ping).await?;
            host.unstage(&record.manifest).await;
            (launch, started)
        }
    };
    launch.finish(started)
}

impl<'a> Launch<'a> {
    fn new(
        host: &'a Host,
        mut config: Config,
        Shape { cpus, memory, disk }: Shape,
        image: &str,
        place: Place,
        program: &'a str,
        began: Instant,
    ) -> Result<Self, Error> {
        if !config.s3.mounts.is_empty() {
            thawbox_s3::check_credentials()?;
        }
        let label = Label {
            name: config.name.clone(),
            tenant: config.tenant.clone(),
            image: image.into(),
            cpus,
            memory,
            disk,
            created: state::now(),
        };
        let mut entry = match place {
            Place::New(id) => host.registry().claim(id, &label)?,
            Place::Kept(entry) => entry,
        };
        entry.epitaph = "it could not be started".into();
        // A fork or a resumed sandbox needs the CPU that this one has.
        config.accel = Some(host.choose_accel(config.accel)?);
        let journal =
            Journal::open(&host.registry().logs(), &entry.folder.id, &config, host.progress.clone())?;
        // The log of a paused sandbox is new too if somebody has removed it.
        if journal.log().is_empty() {
            // The variables' values are their user's.
            let env = config.env.keys().map(|name| (name.clone(), String::new())).collect();
            let details = json!({
                "format": FORMAT,
                "sandbox": entry.folder.id,
                "name": config.name,
                "image": image,
                "cpus": cpus,
                "memory": memory,
                "disk": disk,
                "retention_seconds": config.audit.retention().map(|time| time.as_secs()),
                "settings": serde_json::to_value(Config { env, ..config.clone() }).ok(),
            });
            journal.announce(CREATE, details).and_then(|_| journal.admit())?;
        }
        let wiring = Wiring::new(&config, journal.clone())?;
        let platform = host.platform_for(&config)?;
        Ok(Self { host, platform, config, wiring, journal, entry, label, program, began })
    }

    /// Records the start, and says so if limits that were asked for do not apply.
    fn note_start(&self, start: &Start, machine: &Machine, notes: Option<&Notes>) {
        let missing =
            Layer::ALL.into_iter().filter_map(|layer| machine.missing.iter().find(|found| found.0 == layer));
        if let Some((_, cause)) = missing.clone().find(|(layer, _)| *layer == Layer::Cgroup) {
            (self.platform.progress)(&format!("the limits do not apply: {}", printable(cause)));
        }
        let details = json!({
            "cold": start.cold,
            "accel": start.accel,
            "saved_by": notes.map(|notes| &notes.sandbox),
            "jail": self.platform.jail,
            "jail_lacks": missing.map(|(layer, _)| layer).collect::<Vec<_>>(),
        });
        self.journal.record(Source::Supervisor, "start", details);
    }

    fn console(&self) -> Result<Console, Error> {
        let Some(path) = &self.config.console else { return Ok(Console::default()) };
        if !self.entry.folder.is_paused() {
            return Ok(Console::writing_to(File::create(path).doing("create", path)?));
        }
        // No flag can move the console of a paused sandbox, so it must be able to resume without one.
        let file = File::options().append(true).create(true).open(path).doing("open", path);
        let warn = |error| (self.platform.progress)(&format!("{error}; the console will not be kept"));
        Ok(file.map_err(warn).map(Console::writing_to).unwrap_or_default())
    }

    /// The library must be pinned.
    async fn restore(&self, record: &Record) -> Result<Started, Error> {
        let snapshot = Snapshot::open(record.manifest.clone(), &self.host.library().blobs())?;
        self.thaw(&snapshot, record).await
    }

    /// As [`Self::restore`], for a snapshot in S3. A host that cannot run it downloads nothing.
    async fn restore_from(&self, shelf: Shelf, record: &Record) -> Result<Started, Error> {
        Snapshot::check(&record.manifest, &self.platform).await?;
        let manifest = record.manifest.clone();
        self.thaw(&unblock(move || shelf.open(&manifest)).await?, record).await
    }

    async fn thaw(&self, snapshot: &Snapshot, record: &Record) -> Result<Started, Error> {
        self.wiring.gate.inherit(record.notes.network.0, record.notes.network.1.as_deref())?;
        self.wiring.has_own_rules.store(record.notes.has_own_rules, Ordering::SeqCst);
        self.entry.set_base(record)?;
        self.maker().thaw(snapshot, &record.notes, &self.console()?).await
    }

    fn maker(&self) -> Maker<'_> {
        let Self { host, platform, config, program, .. } = self;
        Maker { host, platform, config, id: &self.entry.folder.id, program }
    }

    fn finish(
        self,
        Started { machine, template, asked, settings, notes }: Started,
    ) -> Result<Arc<Supervisor>, Error> {
        let start = Start {
            cold: machine.backend.is_none() || template.as_ref().is_some_and(|template| template.is_new),
            memory_backend: machine.backend,
            accel: self.config.accel.unwrap_or(Accel::Kvm),
            prepare: asked - self.began,
            machine: asked.elapsed(),
        };
        self.note_start(&start, &machine, notes.as_ref());
        let Self { host, config, wiring, journal, label, entry, .. } = self;
        let shape = Shape { cpus: label.cpus, memory: label.memory, disk: label.disk };
        let supervisor = Supervisor::spawn(
            host,
            (config, wiring, journal),
            (Image { name: label.image, settings }, shape),
            entry,
            machine,
            template,
            start,
        )?;
        notes.into_iter().for_each(|notes| supervisor.inherit(notes));
        Ok(supervisor)
    }
}
