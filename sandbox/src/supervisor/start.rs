//! From settings to a running machine.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use thawbox_machine::{Console, Identity, Machine, Platform, Snapshot, Template, unblock};
use thawbox_protocol::agent::Op;
use thawbox_protocol::monitor::Preload;
use thawbox_rootfs::Settings;
use thawbox_snapshot::Shape;
use thawbox_store::IoContext;

use super::{Image, Supervisor, Wiring};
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
        let entry = entry.map_or_else(|| host.registry().claim(state::new_id()?, &label), Ok)?;
        let accel = host.choose_accel(config.accel)?;
        // A fork or a resumed sandbox needs the CPU that this one has.
        config.accel = Some(accel);
        let wiring = Wiring::new(&config, &entry.folder.id, host.progress.clone())?;
        Ok(Self { host, platform: host.platform(accel)?, config, wiring, entry, label, program, began })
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
        }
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
        let Self { host, config, wiring, label, entry, .. } = self;
        let supervisor = Supervisor::spawn(
            host,
            (config, wiring),
            Image { name: label.image, settings },
            entry,
            machine,
            template,
            start,
        )?;
        notes.into_iter().for_each(|notes| supervisor.inherit(notes));
        Ok(supervisor)
    }
}
