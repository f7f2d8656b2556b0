//! From settings to a running machine.

use std::time::Instant;

use rustix::process::{Gid, getegid, geteuid, getgroups};
use thawbox_machine::{Console, Identity, Machine, Platform, Snapshot, Template};
use thawbox_protocol::jail::{Account, Isolation};
use thawbox_rootfs::Settings;

use crate::state::Notes;
use crate::{Config, Error, Host, Volume};

/// What it takes to start a machine.
pub struct Maker<'a> {
    pub host: &'a Host,
    pub platform: &'a Platform,
    pub config: &'a Config,
    pub id: &'a str,
    /// The name of the first program that will run, if that is known.
    pub program: &'a str,
}

/// A machine, and when its monitor was asked for.
pub struct Started {
    pub machine: Machine,
    pub template: Option<Template>,
    pub asked: Instant,
    pub settings: Settings,
    pub notes: Option<Notes>,
}

impl Maker<'_> {
    /// Starts from an image.
    pub async fn fresh(&self, console: &Console) -> Result<Started, Error> {
        // An imported image must not be collected before the monitor has opened it.
        let _pin = if self.config.image.is_some() { Some(self.host.library().pin().await?) } else { None };
        let (blueprint, settings) = self.host.parts(self.config).await?;
        let identity = self.identity(&settings);
        if self.config.cold == Some(true) {
            let asked = Instant::now();
            let machine = blueprint.boot(self.platform, &identity, console).await?;
            return Ok(Started { machine, template: None, asked, settings, notes: None });
        }
        let mut may_rebuild = true;
        loop {
            let template = Template::provide(self.platform, &blueprint, console).await?;
            let asked = Instant::now();
            match self.clone_of(&template.snapshot, &identity, console).await {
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

    /// Starts from a saved snapshot that has these notes.
    pub async fn thaw(
        &self,
        snapshot: &Snapshot,
        notes: &Notes,
        console: &Console,
    ) -> Result<Started, Error> {
        let (asked, settings) = (Instant::now(), notes.settings.clone());
        let machine = self.clone_of(snapshot, &self.identity(&settings), console).await?;
        Ok(Started { machine, template: None, asked, settings, notes: Some(notes.clone()) })
    }

    async fn clone_of(
        &self,
        snapshot: &Snapshot,
        identity: &Identity,
        console: &Console,
    ) -> Result<Machine, thawbox_machine::Error> {
        let has_mounts = !identity.mounts.is_empty() || !identity.prefixes.is_empty();
        let preload = Template::preload(self.program, has_mounts || !self.config.secrets.is_empty());
        snapshot.restore(self.platform, self.config.memory_backend, preload, identity, console).await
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
            hostname: self.id.into(),
            sudo: self.config.sudo.unwrap_or(true),
            shares: self.config.volumes.iter().filter(is_there).map(Volume::share).collect(),
            mounts: self.config.volumes.iter().map(Volume::mount).collect(),
            prefixes: self.config.s3.for_guest(),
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
}
