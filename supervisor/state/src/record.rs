//! The file that stands for a saved snapshot or a paused sandbox.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_bytes::ByteBuf;
use serde_json::Value;
use thawbox_api::config::{self, network, s3};
use thawbox_api::error::{Error, system_error};
use thawbox_api::{Cause, Config};
use thawbox_rootfs::ImageConfig;
use thawbox_snapshot::{Envelope, Manifest};
use thawbox_store::IoContext;
use thawbox_vmm_client::Origin;

use crate::home::unless_missing;

/// Its body is the stored manifest, and the [`SnapshotMeta`] as JSON, to which a later release can add.
const ENVELOPE: Envelope = Envelope { name: "saved snapshot", magic: *b"THAWSAVE", version: 1 };

/// A saved snapshot or a paused sandbox.
#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotRecord {
    /// What the monitor restores.
    pub manifest: Manifest,
    /// What the supervisor needs besides.
    pub meta: SnapshotMeta,
}

/// Why a sandbox was paused, and how much time it had left.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PauseMeta {
    /// What asked for the pause, or for the removal that it stands in for.
    pub cause: Cause,
    /// The milliseconds that were left of its lease or timeout, unless it had none.
    pub lease_left_ms: Option<u64>,
    /// Whether it was to be removed, and is paused only for its unsent writes.
    pub replaces_removal: bool,
    /// Whether its commands could not be frozen, so that they would run in a copy before that has its own entropy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unfrozen: bool,
    /// Whether the sandbox ran on, and this is only what it goes back to after a crash.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_checkpoint: bool,
}

/// What the supervisor knows about a snapshot, and the monitor need not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SnapshotMeta {
    /// When it was saved, as RFC 3339 writes it.
    pub created: String,
    /// The name that the image had.
    pub image: String,
    /// How the image wants commands to be run.
    #[serde(default)]
    pub settings: ImageConfig,
    /// Bytes of the layers that this save added.
    pub size: u64,
    /// The settings that a sandbox which starts from it inherits.
    #[serde(serialize_with = "without_nulls")]
    pub config: Config,
    /// The commands that clients had started and that may still be running, which count for the lease.
    pub commands: BTreeSet<u32>,
    /// For a paused sandbox, the command with whose end it is removed.
    pub remove_after: Option<u32>,
    /// The id of the sandbox that was saved.
    #[serde(default)]
    pub sandbox: Option<String>,
    /// That sandbox's tenant.
    #[serde(default)]
    pub tenant: Option<String>,
    /// Whether any tenant may start from it.
    #[serde(default)]
    pub is_published: bool,
    /// The only S3 user who may start from it, unless anyone may.
    #[serde(default)]
    pub s3_user: Option<String>,
    /// The same for an organization.
    #[serde(default)]
    pub s3_org: Option<String>,
    /// For a fork or a paused sandbox: the bytes that have crossed the network, and its authority's key.
    #[serde(default)]
    pub network: (u64, Option<String>),
    /// For a fork or a paused sandbox: whether its network rules have been replaced since it was created.
    #[serde(default)]
    pub has_own_rules: bool,
    /// For a paused sandbox: whether it holds writes that have not reached S3. The first release did not say.
    #[serde(default)]
    pub has_unsent: Option<bool>,
    /// For a paused sandbox. The first release did not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<PauseMeta>,
    /// For a fork or a paused sandbox. Without it, all layers count as shared with other sandboxes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// The id of the server's build that made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build: Option<String>,
}

impl SnapshotMeta {
    /// The settings of a fork or a resumed sandbox that is given `config` in the place of those that it had.
    pub fn revised(&self, config: Config) -> Config {
        self.keep_own_rules(config.or(config::inherited(&self.config)))
    }

    pub(crate) fn keep_own_rules(&self, config: Config) -> Config {
        if self.has_own_rules { network::keeping_rules_of(config, &self.config) } else { config }
    }

    /// Without what only a fork or a paused sandbox may take over.
    pub fn for_snapshot(self) -> Self {
        let config = config::inherited(&self.config);
        Self {
            config,
            remove_after: None,
            network: (0, None),
            has_own_rules: false,
            has_unsent: None,
            pause: None,
            origin: None,
            ..self
        }
    }

    /// For a snapshot that anybody may start from.
    pub fn published(mut self) -> Self {
        self.config.env.clear();
        Self { s3_user: None, s3_org: None, is_published: true, ..self }
    }

    /// For a paused sandbox: whether it may hold writes that have not reached S3.
    pub fn may_have_unsent(&self) -> bool {
        self.has_unsent.unwrap_or_else(|| s3::is_writable(&self.config.s3))
    }

    /// Whether a sandbox with these settings may start from the snapshot.
    pub fn may_be_started_by(&self, Config { tenant, s3: store, .. }: &Config) -> bool {
        let owners = [(&self.s3_user, &store.user), (&self.s3_org, &store.org)];
        (self.is_published || self.tenant == *tenant)
            && owners.into_iter().all(|(owner, claimant)| owner.is_none() || owner == claimant)
    }
}

impl SnapshotRecord {
    /// If only the disk was saved, it drops what belongs to the memory of earlier saves.
    pub fn without_unsaved_memory(mut self) -> Self {
        if self.manifest.is_disk_only() {
            self.manifest.memory.clear();
            self.manifest.working_sets.clear();
            self.meta.commands.clear();
            self.meta.remove_after = None;
            self.meta.origin = self.meta.origin.map(|origin| Origin { memory: 0, ..origin });
        }
        self
    }

    /// The stored form.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        let meta = serde_json::to_string(&self.meta).map_err(system_error("store the sandbox's settings"))?;
        Ok(ENVELOPE.wrap(&(ByteBuf::from(self.manifest.encode()), meta)))
    }

    /// Checks and reads the stored form, which errors call `what`.
    pub fn decode(bytes: &[u8], what: &dyn Display) -> Result<Self, Error> {
        let (manifest, meta): (ByteBuf, String) = ENVELOPE.unwrap(bytes, what)?;
        let meta = serde_json::from_str(&meta)
            .map_err(|cause| Error::Invalid(format!("{what} was saved by a newer thawbox: {cause}")))?;
        Ok(Self { manifest: Manifest::decode(&manifest, what)?, meta })
    }

    /// Reads the record at `path`, if there is one.
    pub fn read(path: &Path) -> Result<Option<Self>, Error> {
        let bytes = unless_missing(fs::read(path).io_context("read", path))?;
        bytes.map(|bytes| Self::decode(&bytes, &path.display())).transpose()
    }
}

/// Leaves out the settings that are not set, so that a release which does not know one of their keys can read the rest.
fn without_nulls<S: Serializer>(config: &Config, output: S) -> Result<S::Ok, S::Error> {
    fn strip(value: &mut Value) {
        match value {
            Value::Object(members) => {
                members.retain(|_, member| !member.is_null());
                members.values_mut().for_each(strip);
            }
            Value::Array(items) => items.iter_mut().for_each(strip),
            _ => {}
        }
    }
    let mut value = serde_json::to_value(config).map_err(ser::Error::custom)?;
    strip(&mut value);
    value.serialize(output)
}

/// It is passed to a supervisor's process in its stored form.
impl Serialize for SnapshotRecord {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_bytes(&self.encode().map_err(ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for SnapshotRecord {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::decode(&ByteBuf::deserialize(input)?, &"the record").map_err(de::Error::custom)
    }
}
