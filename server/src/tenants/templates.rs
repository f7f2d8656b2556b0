//! The images and snapshots that a tenant can name.

use thawbox_sandbox::Host;
use thawbox_sandbox::serving::Saved;

use super::{DEFAULT, Source};
use crate::error::Refusal;

/// The names of what the operator's settings start from.
const CONFIGURED: [&str; 2] = ["base", "default"];
const MAX_NAME: usize = 40;

/// One tenant's view of what is stored.
pub struct Templates<'a> {
    pub host: &'a Host,
    pub tenant: &'a str,
}

impl Templates<'_> {
    /// Nothing is ever pulled, and what is somebody else's does not exist.
    pub fn find(&self, template: &str) -> Result<Source, Refusal> {
        let name = untagged(template);
        if CONFIGURED.contains(&name) {
            return Ok(Source::Configured);
        }
        if let Some(own) = self.own(name) {
            return Ok(Source::Snapshot(own.name));
        }
        if self.host.has_image(template) {
            return Ok(Source::Image(template.into()));
        }
        let is_open = |saved: &Saved| saved.is_published || self.owns(saved);
        let saved =
            self.host.saved(name).filter(is_open).ok_or_else(|| Refusal::missing("template", template))?;
        Ok(Source::Snapshot(saved.name))
    }

    /// Its own snapshot of this name.
    pub fn own(&self, name: &str) -> Option<Saved> {
        self.host.saved(&self.stored(untagged(name))).filter(|saved| self.owns(saved))
    }

    /// Its own snapshots, each with the name that it knows.
    pub fn all_own(&self) -> Result<Vec<(String, Saved)>, Refusal> {
        let (prefix, names) = (self.stored(""), self.host.snapshot_names()?);
        let names = names.iter().filter_map(|name| name.strip_prefix(&prefix));
        Ok(names.filter_map(|name| Some((name.to_owned(), self.own(name)?))).collect())
    }

    /// The name to store a snapshot under. If it is taken, then by the tenant's own.
    pub fn claim(&self, name: &str) -> Result<String, Refusal> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain
            || !name.starts_with(char::is_alphanumeric)
            || name.len() > MAX_NAME
            || CONFIGURED.contains(&name)
        {
            return Err(Refusal::invalid(format!(
                "{name:?} cannot name a snapshot: use up to {MAX_NAME} letters, digits, - and _, with a letter or \
                 digit first, and neither \"base\" nor \"default\"; thawbox does not support tags"
            )));
        }
        let stored = self.stored(name);
        match self.host.saved(&stored) {
            Some(saved) if !self.owns(&saved) => {
                Err(Refusal::conflict(format!("the name {name:?} is taken")))
            }
            _ => Ok(stored),
        }
    }

    fn owns(&self, saved: &Saved) -> bool {
        saved.tenant.as_deref().unwrap_or(DEFAULT) == self.tenant
    }

    fn stored(&self, name: &str) -> String {
        if self.tenant == DEFAULT { name.into() } else { format!("{}.{name}", self.tenant) }
    }
}

/// E2B's clients may add the only tag that there is here.
pub fn untagged(template: &str) -> &str {
    template.strip_suffix(":default").unwrap_or(template)
}
