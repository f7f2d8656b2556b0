//! The parts of OCI's and Docker's JSON documents that an import needs.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use super::{ImageConfig, ImportError};
use crate::budget::MAX_DOCUMENT_BYTES;
use crate::oci::OciDigest;

/// OCI's holds a tag or a whole reference, and containerd's a whole reference.
const NAME_ANNOTATIONS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub fn read(what: &'static str, stream: impl Read) -> Result<Vec<u8>, ImportError> {
    let mut bytes = Vec::new();
    match stream.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes) {
        Ok(count) if count as u64 > MAX_DOCUMENT_BYTES => Err(ImportError::DocumentTooLarge(what)),
        Ok(_) => Ok(bytes),
        Err(cause) => Err(ImportError::Unreadable { what: what.into(), cause }),
    }
}

pub fn parse<T: DeserializeOwned>(what: &'static str, bytes: &[u8]) -> Result<T, ImportError> {
    serde_json::from_slice(bytes).map_err(|cause| ImportError::Malformed { what, cause })
}

/// Go writes an empty list or map as `null`.
fn or_null<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(field: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(field)?.unwrap_or_default())
}

/// An index if it has `manifests`, and an image's manifest if it has `config`.
#[derive(Default, Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_null")]
    pub layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: OciDigest,
    pub size: u64,
    pub platform: Option<Platform>,
    artifact_type: Option<String>,
    #[serde(default, deserialize_with = "or_null")]
    annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub fn names(&self) -> Vec<String> {
        NAME_ANNOTATIONS.iter().filter_map(|&key| self.annotations.get(key).cloned()).collect()
    }

    /// Whether it is an attestation, a signature or the like.
    pub fn is_attachment(&self) -> bool {
        self.annotations.contains_key("vnd.docker.reference.type")
            || self.annotations.contains_key("io.containerd.manifest.subject")
            || self.artifact_type.as_ref().is_some_and(|kind| !is_configuration(kind))
            || self.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
    }
}

pub fn is_configuration(media_type: &str) -> bool {
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"]
        .contains(&media_type)
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    #[serde(deserialize_with = "or_null")]
    pub variant: String,
}

impl Platform {
    /// Some tools leave the fields empty, which Docker takes to mean any platform.
    pub fn is_supported(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let slash = if self.variant.is_empty() { "" } else { "/" };
        write!(formatter, "{}/{}{slash}{}", self.os, self.architecture, self.variant)
    }
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(default, deserialize_with = "or_null")]
    pub config: RuntimeConfig,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub struct RootFs {
    /// The digests of the uncompressed layers.
    #[serde(default, deserialize_with = "or_null")]
    pub diff_ids: Vec<OciDigest>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RuntimeConfig {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
}

impl From<RuntimeConfig> for ImageConfig {
    fn from(RuntimeConfig { env, working_dir, user, entrypoint, cmd }: RuntimeConfig) -> Self {
        let is_variable = |pair: &String| pair.split_once('=').is_some_and(|(name, _)| !name.is_empty());
        let absolute = |path: String| if path.starts_with('/') { path } else { format!("/{path}") };
        Self {
            env: env.into_iter().flatten().filter(is_variable).collect(),
            workdir: working_dir.filter(|path| !path.is_empty()).map(absolute),
            user: user.filter(|user| !user.is_empty()),
            // This is how a Dockerfile drops the entry point of its base.
            entrypoint: entrypoint.filter(|words| words != &[""]).unwrap_or_default(),
            cmd: cmd.unwrap_or_default(),
            start: None,
        }
    }
}

/// One image in the `manifest.json` of `docker save`. The strings are paths in the archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct DockerSaveEntry {
    pub config: String,
    #[serde(default, deserialize_with = "or_null")]
    pub repo_tags: Vec<String>,
    #[serde(deserialize_with = "or_null")]
    pub layers: Vec<String>,
}
