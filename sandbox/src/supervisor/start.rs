//! From settings to a running machine.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Gid, getegid, geteuid, getgroups};
use serde_json::json;
use thawbox_audit::{CREATE, FORMAT, Source};
use thawbox_machine::{Console, Identity, Machine, Platform, Snapshot, Template, printable, unblock};
use thawbox_protocol::agent::Op;
use thawbox_protocol::jail::{Account, Isolation, Layer};
use thawbox_protocol::monitor::Preload;
use thawbox_rootfs::Settings;
use thawbox_snapshot::Shape;
use thawbox_store::IoContext;

use super::{Image, Journal, Supervisor, Wiring};
use crate::config::DEFAULT_IMAGE;
use crate::shelf::Shelf;
use crate::state::{self, Entry, Label, Notes, Record};
use crate::{Accel, Config, Error, Host, MemoryBackend, Volume};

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
    /// The paused sandbox with this id or name.
    Paused(String),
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

/// A machine, and when its monitor was asked for.
struct Started {
    machine: Machine,
    template: Option<Template>,
    asked: Instant,
    settings: Settings,
    notes: Option<Notes>,
}

/// Starts a sandbox that this process supervises. It is woken by the first request to its agent.
pub async fn start(host: &Host, origin: Origin, program: &str) -> Result<Arc<Supervisor>, Error> {
    let began = Instant::now();
    let launch = |config: Config, shape, image: &str, entry| {
        Launch::new(host, config, shape, image, entry, program, began)
    };
    let (launch, started) = match origin {
        Origin::Settings(config) if config.from.is_none() => {
            let config = host.admit(&config)?;
            let (shape, image) = (config.shape(), config.image.clone().unwrap_or(DEFAULT_IMAGE.into()));
            let launch = launch(config, shape, &image, None)?;
            let started = launch.fresh().await?;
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
            if !record.notes.admits(&config.s3) {
                return Err(Error::OtherUser(config.from.unwrap_or_default()));
            }
            config.check_against(shape, image)?;
            let launch = launch(config.or(record.notes.config.clone()), shape, image, None)?;
            let started = match shelf {
                Some(shelf) => launch.restore_from(shelf, &record).await?,
                None => launch.restore(&record).await?,
            };
            (launch, started)
        }
        Origin::Fork(record) => {
            let config = Config { name: None, console: None, ..record.notes.config.clone() };
            let launch = launch(config, record.manifest.shape, &record.notes.image, None)?;
            let started = launch.restore(&record).await?;
            (launch, started)
        }
        Origin::Paused(key) => {
            let folder = host.registry().find(&key)?;
            let not_paused = || Error::NotPaused(folder.id.clone());
            let entry = host.registry().reclaim(&folder)?.ok_or_else(not_paused)?;
            let _pin = host.library().pin().await?;
            let record = folder.paused_record()?.ok_or_else(not_paused)?;
            let config = record.notes.config.clone();
            let launch = launch(config, record.manifest.shape, &record.notes.image, Some(entry))?;
            let started = launch.restore(&record).await?;
            // The record is all there is of the sandbox, until the guest has shown that it runs.
            started.machine.ask(Op::Ping).await?;
            host.unstage(&record.manifest).await;
            launch.entry.clear_paused()?;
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
        entry: Option<Entry>,
        program: &'a str,
        began: Instant,
    ) -> Result<Self, Error> {
        if !config.s3.mounts.is_empty() {
            thawbox_s3::check_credentials()?;
        }
        let label = Label {
            name: config.name.clone(),
            image: image.into(),
            cpus,
            memory,
            disk,
            created: state::now(),
        };
        let mut entry = entry.map_or_else(|| host.registry().claim(state::new_id()?, &label), Ok)?;
        entry.epitaph = "it could not be started".into();
        let accel = host.choose_accel(config.accel)?;
        // A fork or a resumed sandbox needs the CPU that this one has.
        config.accel = Some(accel);
        let journal =
            Journal::open(&host.registry().logs(), &entry.folder.id, &config, host.progress.clone())?;
        // The log of a paused sandbox is new too if somebody has removed it.
        if journal.log().is_empty() {
            let details = json!({
                "format": FORMAT,
                "sandbox": entry.folder.id,
                "name": config.name,
                "image": image,
                "cpus": cpus,
                "memory": memory,
                "disk": disk,
                "retention_seconds": config.audit.retention().map(|time| time.as_secs()),
                "settings": serde_json::to_value(&config).ok(),
            });
            journal.announce(CREATE, details).and_then(|_| journal.admit())?;
        }
        let wiring = Wiring::new(&config, journal.clone())?;
        let platform = Platform { jail: config.jail.unwrap_or_default(), ..host.platform(accel)? };
        Ok(Self { host, platform, config, wiring, journal, entry, label, program, began })
    }

    fn identity(&self, image: &Settings) -> Identity {
        // Only a fork or a resumed sandbox can find a source gone. Its mount stays, and gives ESTALE.
        let is_there = |volume: &&Volume| {
            let is_there = volume.source.canonicalize().is_ok_and(|source| source == volume.source);
            if !is_there {
                (self.platform.progress)(&format!(
                    "{:?} is gone, so {:?} cannot be used",
                    volume.source, volume.target
                ));
            }
            is_there
        };
        Identity {
            hostname: self.entry.folder.id.clone(),
            sudo: self.config.sudo.unwrap_or(true),
            shares: self.config.volumes.iter().filter(is_there).map(Volume::share).collect(),
            mounts: self.config.volumes.iter().map(Volume::mount).collect(),
            prefixes: self.config.s3.mounts.iter().map(|mount| mount.for_guest(&self.config.s3)).collect(),
            owner: image.user.clone(),
            isolation: self.isolation(),
        }
    }

    fn isolation(&self) -> Isolation {
        let is_pinned = |volume: &&Volume| match volume.folder_and_file() {
            (folder, Some(_)) => self.host.is_sensitive(folder),
            (_, None) => false,
        };
        Isolation {
            private_pages: self.config.share_pages == Some(false),
            pinned: self.config.volumes.iter().filter(is_pinned).map(Volume::share_name).collect(),
            // On the emulated host every monitor starts as root, whoever has asked for it.
            account: (!geteuid().is_root()).then(|| Account {
                uid: geteuid().as_raw(),
                gid: getegid().as_raw(),
                groups: getgroups().unwrap_or_default().into_iter().map(Gid::as_raw).collect(),
            }),
            ..self.config.limits.isolation()
        }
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

    async fn fresh(&self) -> Result<Started, Error> {
        let console = self.console()?;
        // An imported image must not be collected before the monitor has opened it.
        let _pin = if self.config.image.is_some() { Some(self.host.library().pin().await?) } else { None };
        let (blueprint, settings) = self.host.parts(&self.config).await?;
        let identity = self.identity(&settings);
        if self.config.cold == Some(true) {
            let asked = Instant::now();
            let machine = blueprint.boot(&self.platform, &identity, &console).await?;
            return Ok(Started { machine, template: None, asked, settings, notes: None });
        }
        let mut may_rebuild = true;
        loop {
            let template = Template::provide(&self.platform, &blueprint, &console).await?;
            let asked = Instant::now();
            match self.clone_of(&template.snapshot, &identity, &console).await {
                Ok(machine) => {
                    return Ok(Started { machine, template: Some(template), asked, settings, notes: None });
                }
                Err(error) if error.is_bad_snapshot() && may_rebuild => {
                    (self.platform.progress)(&format!("discarding a template: {error}"));
                    template.discard();
                    may_rebuild = false;
                }
                Err(error) => return Err(error.into()),
            }
        }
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
        self.entry.set_base(record)?;
        let asked = Instant::now();
        let settings = record.notes.settings.clone();
        let machine = self.clone_of(snapshot, &self.identity(&settings), &self.console()?).await?;
        Ok(Started { machine, template: None, asked, settings, notes: Some(record.notes.clone()) })
    }

    async fn clone_of(
        &self,
        snapshot: &Snapshot,
        identity: &Identity,
        console: &Console,
    ) -> Result<Machine, thawbox_machine::Error> {
        let preload = Preload::For(self.program.into());
        snapshot.restore(&self.platform, self.config.memory_backend, preload, identity, console).await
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
