//! Saved snapshots, and forks.

use serde::Serialize;
use thawbox_machine::{Snapshot, unblock};
use tokio::task::JoinSet;

use super::Host;
use crate::state::{Notes, Record};
use crate::supervisor::detached::{self, Task};
use crate::{Accel, Config, Error, Sandbox};

/// A line of [`Host::snapshots`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// Its name.
    pub name: String,
    /// The tenant of the sandbox that was saved.
    pub tenant: Option<String>,
    /// When it was saved, as RFC 3339 writes it.
    pub created: String,
    /// The name that its image had.
    pub image: String,
    /// Its number of vCPUs.
    pub cpus: u8,
    /// Its bytes of memory.
    pub memory: u64,
    /// Its bytes of disk.
    pub disk: u64,
    /// The bytes that saving it added to what its parent had stored.
    pub size: u64,
    /// What is known to be wrong with it.
    pub damage: Option<String>,
}

impl Host {
    /// Saves a sandbox's memory, processes and disk under `name`, for [`Config::from`]. The sandbox carries on.
    ///
    /// If the sandbox has an S3 user or organization, only the same can start from the snapshot.
    pub async fn save(&self, sandbox: &Sandbox, name: &str, replace: bool) -> Result<(), Error> {
        self.store(sandbox, name, replace, false).await
    }

    /// As [`Self::save`], but any S3 user can start from the snapshot, and read all that the guest had in it.
    pub async fn publish(&self, sandbox: &Sandbox, name: &str, replace: bool) -> Result<(), Error> {
        self.store(sandbox, name, replace, true).await
    }

    async fn store(
        &self,
        sandbox: &Sandbox,
        name: &str,
        replace: bool,
        is_public: bool,
    ) -> Result<(), Error> {
        let (library, name) = (self.library(), name.to_owned());
        library.check_vacancy(&name, replace)?;
        let replaced = library.load(&name).ok();
        let pin = library.pin().await?;
        let mut record = sandbox.save().await?;
        record.notes = record.notes.for_snapshot();
        if is_public {
            (record.notes.s3_user, record.notes.s3_org, record.notes.is_published) = (None, None, true);
            record.notes.config.env.clear();
        }
        unblock(move || library.store(&name, &record, replace)).await?;
        drop(pin);
        self.release(replaced).await;
        Ok(())
    }

    /// Frees what only a snapshot that has been replaced was using.
    pub(super) async fn release(&self, replaced: Option<Record>) {
        if let Some(Record { manifest, .. }) = replaced {
            self.unstage(&manifest).await;
            self.library().collect_unless_busy();
        }
    }

    /// Starts `count` copies of a sandbox as it is now, each as [`Self::create`] would, with the original's
    /// settings, but no name and no ports. The original carries on. If one of them fails, none is left.
    ///
    /// Unless they are to `share_writes`, the copies can only read the volumes and S3 mounts that the original can change.
    pub async fn fork(
        &self,
        sandbox: &Sandbox,
        count: usize,
        share_writes: bool,
    ) -> Result<Vec<Sandbox>, Error> {
        let settings = |notes: &Notes| {
            let mut config = notes.config.clone();
            if !share_writes {
                config.forbid_writes();
            }
            config
        };
        let start = async |host: Self, record: Record| {
            host.open(&detached::launch(&host, Task::Fork(record.encode()?.into())).await?).await
        };
        let (mut forks, mut failure) = (Vec::new(), None);
        for fork in self.start_forks(sandbox, settings, vec![self.clone(); count], start).await? {
            fork.map_or_else(|error| failure = Some(error), |fork| forks.push(fork));
        }
        let Some(failure) = failure else { return Ok(forks) };
        for fork in forks {
            let _ = fork.remove().await;
        }
        Err(failure)
    }

    /// Saves `sandbox`, and has each of `hosts` start a copy, all at once. The outcomes are in their order.
    pub(crate) async fn start_forks<Start: Future<Output = Result<Sandbox, Error>> + Send + 'static>(
        &self,
        sandbox: &Sandbox,
        settings: impl FnOnce(&Notes) -> Config,
        hosts: Vec<Self>,
        start: impl Fn(Self, Record) -> Start,
    ) -> Result<Vec<Result<Sandbox, Error>>, Error> {
        let _pin = self.library().pin().await?;
        let mut record = sandbox.save().await?;
        record.notes.config = settings(&record.notes);
        let Config { accel, memory_backend, .. } = record.notes.config;
        let snapshot = Snapshot::open(record.manifest.clone(), &self.library().blobs())?;
        snapshot.stage(&self.platform(accel.unwrap_or(Accel::Kvm))?, memory_backend).await?;

        let starts = hosts.into_iter().map(|host| start(host, record.clone())).enumerate();
        let starts: JoinSet<_> = starts.map(async |(place, start)| (place, start.await)).collect();
        let mut forks = starts.join_all().await;
        self.unstage(&record.manifest).await;
        forks.sort_by_key(|(place, _)| *place);
        Ok(forks.into_iter().map(|(_, fork)| fork).collect())
    }

    /// All saved snapshots, oldest first.
    pub async fn snapshots(&self) -> Result<Vec<SnapshotInfo>, Error> {
        self.registry().list()?;
        let library = self.library();
        let _pin = library.pin().await?;
        let describe = |name: String| {
            let record = match library.load(&name) {
                Err(Error::NotFound(..)) => return None,
                Err(error) => {
                    return Some(SnapshotInfo {
                        name,
                        damage: Some(error.to_string()),
                        ..SnapshotInfo::default()
                    });
                }
                Ok(record) => record,
            };
            let (Record { manifest, notes }, shape) = (record.clone(), record.manifest.shape);
            Some(SnapshotInfo {
                name,
                tenant: notes.tenant,
                created: notes.created,
                image: notes.image,
                cpus: shape.cpus,
                memory: shape.memory,
                disk: shape.disk,
                size: notes.size,
                damage: Snapshot::open(manifest, &library.blobs()).err().map(|error| error.to_string()),
            })
        };
        let mut snapshots: Vec<_> = library.names()?.into_iter().filter_map(describe).collect();
        snapshots.sort_by(|left, right| left.created.cmp(&right.created));
        Ok(snapshots)
    }

    /// Removes a snapshot, and the files that only it needed. Its children and its running sandboxes stay whole.
    pub async fn remove_snapshot(&self, name: &str) -> Result<(), Error> {
        self.registry().list()?;
        let library = self.library();
        let record = library.load(name);
        library.remove(name)?;
        if let Ok(record) = record {
            self.unstage(&record.manifest).await;
        }
        self.collect().await
    }
}
