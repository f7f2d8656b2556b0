//! The images and snapshots that a tenant can name.

use thawbox_api::Error;
use thawbox_state::SnapshotRecord;
use thawbox_supervisor::Node;

use super::{DEFAULT, Source};
use crate::error::ApiError;

/// The names of what the operator's settings start from.
const CONFIGURED: [&str; 2] = ["base", "default"];
const MAX_NAME: usize = 40;

/// Whose a snapshot is, and its size.
#[derive(Clone, Debug)]
pub struct SavedSnapshot {
    pub name: String,
    pub tenant: Option<String>,
    pub is_published: bool,
    /// The id of the sandbox that was saved.
    pub sandbox: Option<String>,
    /// Its vCPUs, and its bytes of memory and of disk.
    pub size: (u32, u64, u64),
}

impl SavedSnapshot {
    /// The snapshot with this name, if there is one that can be read.
    pub fn load(node: &Node, name: &str) -> Option<Self> {
        let SnapshotRecord { manifest, meta } = unless_missing(node.snapshots().load(name))?;
        let size = (manifest.size.cpus.into(), manifest.size.memory, manifest.size.disk);
        Some(Self {
            name: name.into(),
            tenant: meta.tenant,
            is_published: meta.is_published,
            sandbox: meta.sandbox,
            size,
        })
    }
}

/// One tenant's view of what is stored.
pub struct Templates<'a> {
    pub node: &'a Node,
    pub tenant: &'a str,
}

impl Templates<'_> {
    /// Never pulls an image. Another tenant's snapshot counts as missing.
    pub fn find(&self, template: &str) -> Result<Source, ApiError> {
        let name = untagged(template);
        if CONFIGURED.contains(&name) {
            return Ok(Source::Configured);
        }
        if let Some(own) = self.own(name) {
            return Ok(Source::Snapshot(own.name));
        }
        if unless_missing(self.node.images().exists(template)) == Some(true) {
            return Ok(Source::Image(template.into()));
        }
        let is_open = |saved: &SavedSnapshot| saved.is_published || self.owns(saved);
        let saved = SavedSnapshot::load(self.node, name)
            .filter(is_open)
            .ok_or_else(|| ApiError::missing("template", template))?;
        Ok(Source::Snapshot(saved.name))
    }

    /// Its own snapshot of this name.
    pub fn own(&self, name: &str) -> Option<SavedSnapshot> {
        SavedSnapshot::load(self.node, &self.stored(untagged(name))).filter(|saved| self.owns(saved))
    }

    /// Its own snapshots, each with the name that it knows.
    pub fn all_own(&self) -> Result<Vec<(String, SavedSnapshot)>, ApiError> {
        let prefix = self.stored("");
        let names = self.node.snapshots().names()?;
        let names = names.iter().filter_map(|name| name.strip_prefix(&prefix));
        Ok(names.filter_map(|name| Some((name.to_owned(), self.own(name)?))).collect())
    }

    /// The name to store a snapshot under. Fails if another tenant's snapshot has it.
    pub fn name_for_save(&self, name: &str) -> Result<String, ApiError> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain
            || !name.starts_with(char::is_alphanumeric)
            || name.len() > MAX_NAME
            || CONFIGURED.contains(&name)
        {
            return Err(ApiError::invalid(format!(
                "{name:?} cannot name a snapshot: use up to {MAX_NAME} letters, digits, - and _, with a letter or \
                 digit first, and neither \"base\" nor \"default\"; thawbox does not support tags"
            )));
        }
        let stored = self.stored(name);
        match SavedSnapshot::load(self.node, &stored) {
            Some(saved) if !self.owns(&saved) => {
                Err(ApiError::conflict(format!("the name {name:?} is taken")))
            }
            _ => Ok(stored),
        }
    }

    fn owns(&self, saved: &SavedSnapshot) -> bool {
        saved.tenant.as_deref().unwrap_or(DEFAULT) == self.tenant
    }

    fn stored(&self, name: &str) -> String {
        if self.tenant == DEFAULT { name.into() } else { format!("{}.{name}", self.tenant) }
    }
}

/// To a client, a record that cannot be read does not exist, so the error goes to the log.
fn unless_missing<T>(lookup: Result<T, Error>) -> Option<T> {
    match lookup {
        Ok(found) => return Some(found),
        Err(Error::NotFound(..) | Error::Invalid(_)) => {}
        Err(error) => tracing::warn!(%error, "unreadable"),
    }
    None
}

/// E2B's clients may add the only tag that there is here.
pub fn untagged(template: &str) -> &str {
    template.strip_suffix(":default").unwrap_or(template)
}

/// The same text for all spellings of a template's name.
pub fn canonical(template: &str) -> &str {
    let name = untagged(template);
    if CONFIGURED.contains(&name) { CONFIGURED[0] } else { name }
}
