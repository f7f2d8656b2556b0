//! Who may use the server, and how a request becomes settings that stay under the operator's.

mod keys;
mod mounts;
mod request;
mod templates;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Mutex;

use keys::{Keys, check_tenant};
pub use request::{NetworkRules, SandboxRequest, Source};
pub use templates::{SavedSnapshot, Templates, as_uuid, canonical, split_tag, untagged};
use thawbox_api::config::network::{first_not_allowed, proxy};
use thawbox_api::config::{Config, DEFAULT_IMAGE, OnExpiry, Size, for_snapshot, forbid_writes, vm_size};
use thawbox_api::{SandboxSpec, Secrets};
use thawbox_protocol::lock;
use thawbox_supervisor::Node;

use crate::error::{ApiError, Error};
use crate::http::is_same_secret;
use crate::settings::{Ceiling, Settings, Tenant};
use crate::volumes::Place;

/// The tenant of the key in the environment. It shares its snapshots and prefixes with the command line.
pub const DEFAULT: &str = "default";
/// Each size costs a base snapshot, so there must not be many to choose from.
const MEMORY_STEP: u64 = 128 << 20;
const MAX_RULES: usize = 256;
/// By default, a tenant may have this many more paused sandboxes than the server may run.
const EXTRA_PAUSED: usize = 256;

pub struct Tenants {
    /// For the tokens of their sandboxes, and the addresses of their uploads.
    pub signing_key: [u8; 32],
    pub volume_place: Place,
    node: Node,
    pub shared: Config,
    /// For each section, its settings over the shared ones.
    bases: BTreeMap<String, Config>,
    ceiling: Ceiling,
    default_max_paused: usize,
    sections: BTreeMap<String, Tenant>,
    registries: Vec<String>,
    keys_file: Option<PathBuf>,
    keys: Mutex<Keys>,
}

impl Tenants {
    /// Fails if the settings of any tenant could not start a sandbox.
    pub fn new(
        node: &Node,
        shared: Config,
        settings: &Settings,
        signing_key: [u8; 32],
    ) -> Result<Self, Error> {
        let tenants = Self { signing_key, ..Self::unchecked(node, shared, settings)? };
        tenants.reload_keys()?;
        for name in tenants.sections.keys().map(String::as_str).chain([DEFAULT]) {
            let invalid = |problem| Error::Invalid(format!("the settings of the tenant {name:?}: {problem}"));
            check_tenant(name).and_then(|()| tenants.check(name)).map_err(invalid)?;
        }
        Ok(tenants)
    }

    fn unchecked(node: &Node, shared: Config, settings: &Settings) -> Result<Self, Error> {
        let base =
            |(name, section): (&String, &Tenant)| (name.clone(), section.sandbox.clone().or(shared.clone()));
        Ok(Self {
            signing_key: [0; 32],
            volume_place: Place::of(&node.home, &shared, settings)?,
            node: node.clone(),
            bases: settings.tenants.iter().map(base).collect(),
            shared,
            ceiling: settings.ceiling,
            default_max_paused: settings.max_sandboxes().saturating_add(EXTRA_PAUSED),
            sections: settings.tenants.clone(),
            registries: settings.registries.clone(),
            keys_file: settings.keys.clone(),
            keys: Mutex::default(),
        })
    }

    fn check(&self, tenant: &str) -> Result<(), String> {
        let base = self.base(tenant);
        let unfit = [
            ("name", base.name.is_some()),
            ("tenant", base.tenant.is_some()),
            ("metadata", !base.metadata.is_empty()),
            ("console", base.console.is_some()),
            ("ports", !base.network.ports.is_empty()),
            ("narrow", base.network.egress.narrow.is_some()),
            ("accel", base.accel != self.shared.accel),
        ];
        if let Some((key, _)) = unfit.into_iter().find(|(_, is_set)| *is_set) {
            return Err(format!("`{key}` cannot be set for all of a server's sandboxes"));
        }
        if let Some(name) = base.from.as_ref().filter(|name| SavedSnapshot::load(&self.node, name).is_none())
        {
            return Err(format!("there is no snapshot {name:?}; one that is in S3 has to be pulled first"));
        }
        check_secrets(self.sample_spec(tenant)?.config()).map_err(|error| error.to_string())
    }

    /// What a sandbox of `tenant` gets if it has a user and an organization.
    fn sample_spec(&self, tenant: &str) -> Result<SandboxSpec, String> {
        let store = &self.base(tenant).s3;
        let anybody = |fixed: &Option<String>| fixed.clone().or(Some("anybody".into()));
        let request = SandboxRequest {
            user: anybody(&store.user),
            org: anybody(&store.org),
            ..SandboxRequest::default()
        };
        self.spec(tenant, &request).map_err(|error| error.message)
    }

    /// The S3 mounts of such a sandbox of the default tenant's.
    pub fn sample_store(&self) -> Result<thawbox_api::config::S3, Error> {
        Ok(self.sample_spec(DEFAULT).map_err(Error::Invalid)?.config().s3.clone())
    }

    /// If the new keys are not valid, the old ones stay.
    pub fn reload_keys(&self) -> Result<(), Error> {
        let keys = Keys::load(self.keys_file.as_deref())?;
        let writable = self.shared.volumes.iter().find(|volume| volume.is_writable());
        if let Some(volume) = writable.filter(|_| keys.tenants().len() > 1) {
            return Err(Error::Invalid(format!(
                "all tenants would write to {:?}: make it read-only or cow, or move it to a tenant's section",
                volume.source
            )));
        }
        *lock(&self.keys) = keys;
        Ok(())
    }

    pub fn of_key(&self, key: &[u8]) -> Option<String> {
        lock(&self.keys).tenant(key).map(str::to_owned)
    }

    /// The tenants that have a key.
    pub fn names(&self) -> BTreeSet<String> {
        lock(&self.keys).tenants().into_iter().map(str::to_owned).collect()
    }

    /// By these, the sandbox with this `id` can tell later that one of its tenant's keys has been withdrawn.
    pub fn key_fingerprints(&self, tenant: &str, id: &str) -> BTreeSet<String> {
        lock(&self.keys).fingerprints(tenant, id)
    }

    /// The token of the volume `id` for whoever has shown `key`. It is valid for as long as that key is.
    pub fn volume_token(&self, key: &[u8], id: &str) -> String {
        keys::volume_token(&blake3::hash(key), id)
    }

    pub fn is_volume_token(&self, tenant: &str, id: &str, token: &[u8]) -> bool {
        lock(&self.keys).of(tenant).any(|key| is_same_secret(keys::volume_token(key, id).as_bytes(), token))
    }

    pub fn ceiling(&self, tenant: &str) -> Ceiling {
        self.sections.get(tenant).map_or(self.ceiling, |section| section.ceiling.or(self.ceiling))
    }

    /// How many of its sandboxes may be paused, or be waiting for a timeout that pauses them.
    pub fn max_paused(&self, tenant: &str) -> usize {
        self.ceiling(tenant).paused.unwrap_or(self.default_max_paused)
    }

    pub fn check_timeout(&self, tenant: &str, seconds: u64) -> Result<(), ApiError> {
        let most = self.ceiling(tenant).timeout().as_secs();
        if seconds > most {
            return Err(ApiError::invalid(format!("a timeout can be at most {most} seconds")));
        }
        Ok(())
    }

    pub fn templates<'a>(&'a self, tenant: &'a str) -> Templates<'a> {
        Templates { node: &self.node, tenant }
    }

    /// The settings and the size of a new sandbox. A request that goes beyond the operator's settings is refused.
    pub fn grant(
        &self,
        tenant: &str,
        request: &SandboxRequest,
    ) -> Result<(SandboxSpec, (u32, u64, u64)), ApiError> {
        self.check_network(tenant, &request.network)?;
        let mut draft = self.draft(tenant, request)?;
        if let Some(target) = mounts::missing(&draft, request.mounts.as_deref().unwrap_or_default()) {
            return Err(ApiError::forbidden(format!("the server's settings mount nothing on {target:?}")));
        }
        let size @ (cpus, memory, _) = self.size_of(&draft);
        self.check_size(tenant, request.cpus.unwrap_or(cpus).max(cpus), memory)?;
        let (_, usual_memory, _) = self.size_of(self.base(tenant));
        if request.memory.is_some_and(|wanted| wanted != usual_memory && wanted % MEMORY_STEP != 0) {
            return Err(ApiError::invalid(format!("memory must be a multiple of {}", Size(MEMORY_STEP))));
        }
        if draft.from.is_some() {
            // If a larger snapshot takes this one's name before the start, the start fails.
            draft.cpus.get_or_insert(cpus);
            draft.memory.get_or_insert(Size(memory));
        }
        Ok((self.resolve(tenant, request, &draft)?, size))
    }

    /// The settings of a build of this size: the network and the secrets of the tenant's sandboxes, and no mounts.
    pub fn build_config(
        &self,
        tenant: &str,
        cpus: Option<u32>,
        memory: Option<u64>,
    ) -> Result<Config, ApiError> {
        let mut config = self.base(tenant).clone();
        let (usual_cpus, usual_memory, _) = self.size_of(&config);
        // Older SDKs ask for two vCPUs unasked.
        let most_cpus = self.ceiling(tenant).cpus.unwrap_or_default().max(usual_cpus);
        let cpus = cpus.unwrap_or(usual_cpus).min(most_cpus);
        let memory = memory.unwrap_or(usual_memory);
        self.check_size(tenant, cpus, memory)?;
        config.tenant = (tenant != DEFAULT).then(|| tenant.into());
        config.cpus = Some(cpus);
        config.memory = Some(Size(memory));
        config.image = None;
        config.from = None;
        config.volumes.clear();
        config.s3 = Default::default();
        self.node.resolve(&config)?;
        Ok(config)
    }

    /// What the tenant's sandboxes start from if they name no template.
    pub fn configured_source(&self, tenant: &str) -> Source {
        let Config { from, image, .. } = self.base(tenant).clone();
        from.map_or_else(|| Source::Image(image.unwrap_or(DEFAULT_IMAGE.into())), Source::Snapshot)
    }

    pub fn may_pull_from(&self, tenant: &str, registry: &str) -> bool {
        let own = self.sections.get(tenant).and_then(|section| section.registries.as_ref());
        own.unwrap_or(&self.registries).iter().any(|allowed| allowed.eq_ignore_ascii_case(registry))
    }

    /// Fails if a new sandbox of this size is beyond the tenant's ceiling.
    pub fn check_size(&self, tenant: &str, cpus: u32, memory: u64) -> Result<(), ApiError> {
        let (usual_cpus, usual_memory, _) = self.size_of(self.base(tenant));
        let ceiling = self.ceiling(tenant);
        let most_cpus = ceiling.cpus.unwrap_or_default().max(usual_cpus);
        let most_memory = ceiling.memory.map_or(usual_memory, |size| size.0.max(usual_memory));
        if cpus > most_cpus || memory > most_memory {
            let most = format!("{most_cpus} vCPUs and {} of memory", Size(most_memory));
            return Err(ApiError::forbidden(format!("the server's settings allow at most {most}")));
        }
        Ok(())
    }

    /// The vCPUs, memory and disk of a sandbox with these settings. A snapshot has its own.
    fn size_of(&self, config: &Config) -> (u32, u64, u64) {
        let saved = config.from.as_deref().and_then(|name| SavedSnapshot::load(&self.node, name));
        let size = vm_size(config);
        saved.map_or((size.cpus.into(), size.memory, size.disk), |saved| saved.size)
    }

    /// Fails if a rule is malformed, or allows what the operator does not.
    pub fn check_network(&self, tenant: &str, rules: &NetworkRules) -> Result<(), ApiError> {
        if rules.allow.len() + rules.deny.len() > MAX_RULES {
            return Err(ApiError::invalid(format!("a sandbox can have at most {MAX_RULES} network rules")));
        }
        let base = self.base(tenant);
        let narrow = rules.narrow();
        first_not_allowed(&base.network, &base.secrets, &narrow.deny)?;
        match first_not_allowed(&base.network, &base.secrets, &narrow.except)? {
            Some(rule) => {
                Err(ApiError::forbidden(format!("the server's settings do not allow traffic to {rule:?}")))
            }
            None => Ok(()),
        }
    }

    /// As much of a request as the server's current settings allow.
    pub fn spec(&self, tenant: &str, request: &SandboxRequest) -> Result<SandboxSpec, ApiError> {
        self.resolve(tenant, request, &self.draft(tenant, request)?)
    }

    fn resolve(
        &self,
        tenant: &str,
        request: &SandboxRequest,
        draft: &Config,
    ) -> Result<SandboxSpec, ApiError> {
        let mut spec = self.node.resolve(draft)?;
        if tenant != DEFAULT || self.has_others() {
            mounts::check_apart(spec.config(), tenant, self.own_mounts(tenant))?;
        }
        if !request.volumes.is_empty() {
            let mut config = spec.config().clone();
            for mount in &request.volumes {
                self.volume_place.mount(&mut config, tenant, mount, self.ceiling(tenant).volume_size());
            }
            spec = self.node.resolve(&config)?;
        }
        if !request.is_read_only {
            return Ok(spec);
        }
        let mut config = spec.config().clone();
        forbid_writes(&mut config);
        Ok(SandboxSpec::from_stored(config, spec.machine.size)?)
    }

    pub fn pauses_on_expiry(&self, tenant: &str, request: &SandboxRequest) -> bool {
        request.on_expiry.or(self.base(tenant).on_expiry) == Some(OnExpiry::Pause)
    }

    fn draft(&self, tenant: &str, request: &SandboxRequest) -> Result<Config, ApiError> {
        let mut config = self.base(tenant).clone();
        match &request.source {
            Source::Configured => {}
            Source::Image(name) => {
                config.image = Some(name.clone());
                config.from = None;
            }
            Source::Snapshot(name) => config = for_snapshot(config, name),
        }
        config.tenant = (tenant != DEFAULT).then(|| tenant.into());
        config.cpus = request.cpus.or(config.cpus);
        config.memory = request.memory.map(Size).or(config.memory);
        config.on_expiry = request.on_expiry.or(config.on_expiry);
        config.pause_memory = request.pause_memory.or(config.pause_memory);
        config.env.extend(request.env.clone());
        config.network.egress.narrow = Some(request.network.narrow());
        mounts::assign(&mut config, tenant, self.own_mounts(tenant), request)?;
        if let Some(wanted) = &request.mounts {
            mounts::narrow(&mut config, wanted);
        }
        mounts::drop_idle_quota(&mut config);
        Ok(config)
    }

    fn base(&self, tenant: &str) -> &Config {
        self.bases.get(tenant).unwrap_or(&self.shared)
    }

    fn own_mounts(&self, tenant: &str) -> &[thawbox_api::config::S3Mount] {
        self.sections.get(tenant).map_or(&[], |section| &section.sandbox.s3.mounts)
    }

    fn has_others(&self) -> bool {
        self.sections.keys().any(|name| name != DEFAULT)
            || lock(&self.keys).tenants().iter().any(|name| *name != DEFAULT)
    }
}

/// Fails if these settings need a secret or a credential that this process lacks.
fn check_secrets(config: &Config) -> Result<(), thawbox_api::Error> {
    let secrets = Secrets::from_env(config);
    // A source of credentials that is only down shows in `/readyz`.
    if !config.s3.mounts.is_empty()
        && let Err(error @ thawbox_s3::Error::NoCredentials(_)) =
            thawbox_s3::CredentialSource::from_env().check()
    {
        return Err(error.into());
    }
    proxy(config, secrets.for_proxy(config)?, std::sync::Arc::new(|_| {})).map(drop)
}
