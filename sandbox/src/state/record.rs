//! The file that stands for a saved snapshot or a paused sandbox.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use thawbox_rootfs::Settings;
use thawbox_snapshot::{Kind, Manifest};
use thawbox_store::IoContext;

use crate::{Config, Egress, Error};

/// Its body is the stored manifest and the notes as JSON, to which a later release can add.
const KIND: Kind = Kind { name: "saved snapshot", magic: *b"THAWSAVE", version: 1 };

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub manifest: Manifest,
    pub notes: Notes,
}

/// What the supervisor knows about a snapshot, and the monitor need not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    pub created: String,
    /// The name that the image had.
    pub image: String,
    /// How the image wants commands to be run.
    #[serde(default)]
    pub settings: Settings,
    /// Bytes of the layers that this save added.
    pub size: u64,
    /// The settings that a sandbox which starts from it inherits.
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
}

impl Notes {
    /// The settings of a fork or a resumed sandbox that is given `config` in the place of those that it had.
    /// Rules that were set on the sandbox itself stay, and no new secret opens a way past them.
    pub fn revised(&self, config: Config) -> Config {
        let mut config = config.or(self.config.heritage());
        if self.has_own_rules {
            let narrow = config.network.egress.narrow.take();
            config.network.egress = Egress { narrow, ..self.config.network.egress.clone() };
            config.secrets.retain(|secret| self.config.secrets.contains(secret));
        }
        config
    }

    /// Without what only a fork or a paused sandbox may take over.
    pub fn for_snapshot(self) -> Self {
        let config = self.config.heritage();
        Self { config, remove_after: None, network: (0, None), has_own_rules: false, ..self }
    }

    /// Whether a sandbox with these settings may start from the snapshot.
    pub fn admits(&self, Config { tenant, s3: store, .. }: &Config) -> bool {
        let owners = [(&self.s3_user, &store.user), (&self.s3_org, &store.org)];
        (self.is_published || self.tenant == *tenant)
            && owners.into_iter().all(|(owner, claimant)| owner.is_none() || owner == claimant)
    }
}

impl Record {
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        let notes =
            serde_json::to_string(&self.notes).map_err(Error::system("store the sandbox's settings"))?;
        Ok(KIND.wrap(&(ByteBuf::from(self.manifest.encode()), notes)))
    }

    /// Checks and reads the stored form, which errors call `what`.
    pub fn decode(bytes: &[u8], what: &dyn Display) -> Result<Self, Error> {
        let (manifest, notes): (ByteBuf, String) = KIND.unwrap(bytes, what)?;
        let notes = serde_json::from_str(&notes)
            .map_err(|cause| Error::Invalid(format!("{what} was saved by a newer thawbox: {cause}")))?;
        Ok(Self { manifest: Manifest::decode(&manifest, what)?, notes })
    }

    /// Reads the record at `path`, if there is one.
    pub fn read(path: &Path) -> Result<Option<Self>, Error> {
        match fs::read(path).doing("read", path) {
            Err(error) if error.is_not_found() => Ok(None),
            bytes => Self::decode(&bytes?, &path.display()).map(Some),
        }
    }
}
