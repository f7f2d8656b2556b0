//! Where volumes keep their files, and how a sandbox mounts one.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use thawbox_api::Error;
use thawbox_api::config::{Config, S3Mount, Size, Volume};
use thawbox_s3::SNAPSHOT_FOLDER;
use thawbox_state::{Home, RemoteSnapshot};

use crate::settings::Settings;

/// A volume in a sandbox's request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMount {
    pub id: String,
    pub name: String,
    pub path: String,
}

#[derive(Clone)]
pub enum Place {
    /// It has a folder for each volume.
    Folder(PathBuf),
    /// For a cluster. `folder` is empty, or ends in a slash.
    Bucket { bucket: String, folder: String },
}

impl Place {
    /// `shared` are the settings of every sandbox.
    pub fn of(home: &Home, shared: &Config, settings: &Settings) -> Result<Self, Error> {
        let Some(cluster) = &settings.cluster else { return Ok(Self::Folder(folder_in(home))) };
        let (bucket, own) = RemoteSnapshot::parse_folder(&cluster.storage, &shared.s3)?;
        let folder = own.strip_suffix(&format!("{SNAPSHOT_FOLDER}/")).unwrap_or(&own).into();
        Ok(Self::Bucket { bucket, folder })
    }

    /// Adds a volume to settings whose own volumes have been checked for what they expose.
    pub fn mount(
        &self,
        config: &mut Config,
        tenant: &str,
        VolumeMount { id, path, .. }: &VolumeMount,
        quota: u64,
    ) {
        match self {
            Self::Folder(folder) => {
                let mut volume = Volume::new(folder.join(id), path);
                volume.quota = Some(Size(quota));
                config.volumes.push(volume);
                // It is inside the home folder.
                config.allow_sensitive = Some(true);
            }
            Self::Bucket { bucket, folder } => {
                let mut mount = S3Mount::new(prefix_of(folder, tenant, id), path);
                mount.bucket = Some(bucket.clone());
                mount.quota = Some(Size(quota));
                config.s3.mounts.push(mount);
            }
        }
    }
}

pub fn folder_in(home: &Home) -> PathBuf {
    home.path().join("volumes")
}

/// At the top of a bucket, no mount of another tenant's may lead into `tenants/`.
pub fn prefix_of(folder: &str, tenant: &str, id: &str) -> String {
    format!("{folder}tenants/{tenant}/volumes/{id}/")
}
