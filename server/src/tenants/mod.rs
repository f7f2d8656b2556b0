//! Who may use the server, and how a wish becomes settings that stay under the operator's.

mod keys;
mod mounts;
mod templates;
#[cfg(test)]
mod tests;
mod wish;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use keys::{Keys, check_tenant};
pub use templates::{Templates, untagged};
use thawbox_sandbox::{Config, Host, OnExpiry, Size};
pub use wish::{Reach, Source, Wish};

use crate::error::Refusal;
use crate::settings::{Ceiling, Tenant};
use crate::{Error, Settings, lock};

/// The tenant of the key in the environment. It shares its snapshots and prefixes with the command line.
pub const DEFAULT: &str = "default";
/// Each size costs a template, so there must not be many to choose from.
const MEMORY_STEP: u64 = 128 << 20;
const MAX_RULES: usize = 256;

pub struct Tenants {
    host: Host,
    shared: Config,
    ceiling: Ceiling,
    sections: BTreeMap<String, Tenant>,
    keys_file: Option<PathBuf>,
    keys: Mutex<Keys>,
}

impl Tenants {
    /// Fails if the settings of any tenant could not start a sandbox.
    pub fn new(host: &Host, shared: Config, settings: &Settings) -> Result<Self, Error> {
        let (sections, keys_file) = (settings.tenants.clone(), settings.keys.clone());
        let keys = Mutex::default();
        let tenants =
            Self { host: host.clone(), shared, ceiling: settings.ceiling, sections, keys_file, keys };
        tenants.reload_keys()?;
        for name in tenants.sections.keys().map(String::as_str).chain([DEFAULT]) {
            let invalid = |problem| Error::Invalid(format!("the settings of the tenant {name:?}: {problem}"));
            check_tenant(name).and_then(|()| tenants.check(name)).map_err(invalid)?;
        }
        Ok(tenants)
    }

    fn check(&self, tenant: &str) -> Result<(), String> {
        let base = self.base(tenant);
        let unfit = [
            ("name", base.name.is_some()),
            ("tenant", base.tenant.is_some()),
            ("console", base.console.is_some()),
            ("ports", !base.network.ports.is_empty()),
            ("narrow", base.network.egress.narrow.is_some()),
            ("accel", base.accel != self.shared.accel),
        ];
        if let Some((key, _)) = unfit.into_iter().find(|(_, is_set)| *is_set) {
            return Err(format!("`{key}` cannot be set for all of a server's sandboxes"));
        }
        if let Some(name) = base.from.filter(|name| self.host.saved(name).is_none()) {
            return Err(format!("there is no snapshot {name:?}; one that is in S3 has to be pulled first"));
        }
        let anybody = |fixed: Option<String>| fixed.or(Some("anybody".into()));
        let wish = Wish { user: anybody(base.s3.user), org: anybody(base.s3.org), ..Wish::default() };
        let draft = self.draft(tenant, &wish).map_err(|refusal| refusal.message)?;
        self.host.check_secrets(&draft).map_err(|error| error.to_string())?;
        self.admit(tenant, &wish, &draft).map(drop).map_err(|refusal| refusal.message)
    }

    /// If the new keys are not valid, the old ones stay.
    pub fn reload_keys(&self) -> Result<(), Error> {
        let keys = Keys::load(self.keys_file.as_deref())?;
        let writable = self.shared.volumes.iter().find(|volume| !volume.read_only && !volume.cow);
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

    pub fn ceiling(&self, tenant: &str) -> Ceiling {
        self.sections.get(tenant).map_or(self.ceiling, |section| section.ceiling.or(self.ceiling))
    }

    pub fn templates<'a>(&'a self, tenant: &'a str) -> Templates<'a> {
        Templates { host: &self.host, tenant }
    }

    /// The settings and the size of a new sandbox. A wish that goes beyond the operator's settings is refused.
    pub fn grant(&self, tenant: &str, wish: &Wish) -> Result<(Config, (u32, u64, u64)), Refusal> {
        self.check_reach(tenant, &wish.network)?;
        let draft = self.draft(tenant, wish)?;
        if let Some(target) = mounts::missing(&draft, wish.mounts.as_deref().unwrap_or_default()) {
            return Err(Refusal::forbidden(format!("the server's settings mount nothing on {target:?}")));
        }
        let (base, ceiling) = (self.base(tenant), self.ceiling(tenant));
        let saved = |config: &Config| Some(self.host.saved(config.from.as_deref()?)?.size);
        let (usual_cpus, usual_memory, _) = saved(&base).unwrap_or(base.size());
        let size @ (cpus, memory, _) = saved(&draft).unwrap_or(draft.size());
        let most_cpus = ceiling.cpus.unwrap_or_default().max(usual_cpus);
        let most_memory = ceiling.memory.map_or(usual_memory, |size| size.0.max(usual_memory));
        if wish.cpus.unwrap_or(cpus).max(cpus) > most_cpus || memory > most_memory {
            let most = format!("{most_cpus} vCPUs and {} of memory", Size(most_memory));
            return Err(Refusal::forbidden(format!("the server's settings allow at most {most}")));
        }
        if wish.memory.is_some_and(|wanted| wanted != usual_memory && wanted % MEMORY_STEP != 0) {
            return Err(Refusal::invalid(format!("memory must be a multiple of {}", Size(MEMORY_STEP))));
        }
        Ok((self.admit(tenant, wish, &draft)?, size))
    }

    /// Fails if a rule is malformed, or allows what the operator does not.
    pub fn check_reach(&self, tenant: &str, reach: &Reach) -> Result<(), Refusal> {
        if reach.allow.len() + reach.deny.len() > MAX_RULES {
            return Err(Refusal::invalid(format!("a sandbox can have at most {MAX_RULES} network rules")));
        }
        let (base, narrow) = (self.base(tenant), reach.narrow());
        base.network.beyond(&base.secrets, &narrow.deny)?;
        base.network.beyond(&base.secrets, &narrow.except)?.map_or(Ok(()), |rule| {
            Err(Refusal::forbidden(format!("the server's settings do not allow traffic to {rule:?}")))
        })
    }

    /// As much of a wish as the operator's settings allow today.
    pub fn config(&self, tenant: &str, wish: &Wish) -> Result<Config, Refusal> {
        self.admit(tenant, wish, &self.draft(tenant, wish)?)
    }

    fn admit(&self, tenant: &str, wish: &Wish, draft: &Config) -> Result<Config, Refusal> {
        let mut config = self.host.admit(draft)?;
        if tenant != DEFAULT || self.has_others() {
            mounts::check_apart(&config, tenant, self.own_mounts(tenant))?;
        }
        if wish.is_read_only {
            config.forbid_writes();
        }
        Ok(config)
    }

    pub fn on_expiry(&self, tenant: &str, wish: &Wish) -> OnExpiry {
        wish.on_expiry.or(self.base(tenant).on_expiry).unwrap_or(OnExpiry::Remove)
    }

    fn draft(&self, tenant: &str, wish: &Wish) -> Result<Config, Refusal> {
        let mut config = self.base(tenant);
        match &wish.source {
            Source::Configured => {}
            Source::Image(name) => (config.image, config.from) = (Some(name.clone()), None),
            Source::Snapshot(name) => config = config.restoring(name),
        }
        config.tenant = (tenant != DEFAULT).then(|| tenant.into());
        config.cpus = wish.cpus.or(config.cpus);
        config.memory = wish.memory.map(Size).or(config.memory);
        config.on_expiry = wish.on_expiry.or(config.on_expiry);
        config.env.extend(wish.env.clone());
        config.network.egress.narrow = Some(wish.network.narrow());
        mounts::assign(&mut config, tenant, self.own_mounts(tenant), wish)?;
        if let Some(wanted) = &wish.mounts {
            mounts::narrow(&mut config, wanted);
        }
        mounts::drop_idle_quota(&mut config);
        Ok(config)
    }

    fn base(&self, tenant: &str) -> Config {
        let shared = self.shared.clone();
        match self.sections.get(tenant) {
            Some(section) => section.sandbox.clone().or(shared),
            None => shared,
        }
    }

    fn own_mounts(&self, tenant: &str) -> &[thawbox_sandbox::S3Mount] {
        self.sections.get(tenant).map_or(&[], |section| &section.sandbox.s3.mounts)
    }

    fn has_others(&self) -> bool {
        self.sections.keys().any(|name| name != DEFAULT)
            || lock(&self.keys).tenants().iter().any(|name| *name != DEFAULT)
    }
}
