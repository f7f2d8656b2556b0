//! The images and snapshots that a tenant can name.

use thawbox_api::Error;
use thawbox_state::{DEFAULT_TAG, SnapshotRecord};
use thawbox_store::Digest;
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
    /// The id of the build that made it, or else one that follows from its content.
    pub build: String,
    /// As RFC 3339 writes it.
    pub created: String,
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
            build: meta.build.unwrap_or_else(|| as_uuid(&Digest::of(&manifest.encode()).to_string())),
            created: meta.created,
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
        let open = |name: &str| SavedSnapshot::load(self.node, name).filter(is_open);
        let saved = open(name)
            .or_else(|| open(&name.to_lowercase()))
            .ok_or_else(|| ApiError::missing("template", template))?;
        Ok(Source::Snapshot(saved.name))
    }

    /// Its own snapshot of this name, as it is spelled or else in lower case. A build's id can stand for a tag.
    pub fn own(&self, name: &str) -> Option<SavedSnapshot> {
        let load =
            |name: &str| SavedSnapshot::load(self.node, &self.stored(name)).filter(|saved| self.owns(saved));
        let (template, tag) = split_tag(name);
        if is_uuid(tag) {
            return self
                .tags_of(template)
                .ok()?
                .into_iter()
                .map(|(_, saved)| saved)
                .find(|saved| saved.build == tag);
        }
        load(untagged(name)).or_else(|| load(&untagged(name).to_lowercase()))
    }

    /// The tags of its own template of this name, each with its snapshot.
    pub fn tags_of(&self, template: &str) -> Result<Vec<(String, SavedSnapshot)>, ApiError> {
        let names = self.node.snapshots().names()?;
        let tags_of = |template: &str| {
            let stored = self.stored(template);
            let own = names.iter().filter(|name| split_tag(name).0 == stored);
            let load =
                |name: &String| Some((split_tag(name).1.to_owned(), SavedSnapshot::load(self.node, name)?));
            Vec::from_iter(own.filter_map(load).filter(|(_, saved)| self.owns(saved)))
        };
        let exact = tags_of(template);
        Ok(if exact.is_empty() { tags_of(&template.to_lowercase()) } else { exact })
    }

    /// The snapshots that the operator has published, and that are not its own.
    pub fn published(&self) -> Result<Vec<SavedSnapshot>, ApiError> {
        let all = self
            .node
            .snapshots()
            .names()?
            .into_iter()
            .filter_map(|name| SavedSnapshot::load(self.node, &name));
        Ok(all.filter(|saved| saved.is_published && !self.owns(saved)).collect())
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
        let is_plain = |text: &str, more: &[u8]| {
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || more.contains(&byte))
                && text.starts_with(char::is_alphanumeric)
                && text.len() <= MAX_NAME
        };
        let (template, tag) = split_tag(name);
        if !is_plain(template, b"-_") || CONFIGURED.contains(&template) {
            return Err(ApiError::invalid(format!(
                "{template:?} cannot name a snapshot or a template: use up to {MAX_NAME} letters, digits, - and _, with \
                 a letter or digit first, and neither \"base\" nor \"default\""
            )));
        }
        if !is_plain(tag, b"-_.") || is_uuid(tag) {
            return Err(ApiError::invalid(format!(
                "{tag:?} cannot be a tag: use up to {MAX_NAME} letters, digits, -, _ and ., and no UUID"
            )));
        }
        let stored = self.stored(untagged(name));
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

    /// The name under which its own snapshot `name` is stored.
    pub fn stored(&self, name: &str) -> String {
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

/// A template's name and its tag.
pub fn split_tag(name: &str) -> (&str, &str) {
    name.split_once(':').unwrap_or((name, DEFAULT_TAG))
}

/// Puts the dashes of a UUID in the first 32 of these digits.
pub fn as_uuid(digits: &str) -> String {
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-")
}

fn is_uuid(text: &str) -> bool {
    let digits = text.replace('-', "");
    digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()) && as_uuid(&digits) == text
}

/// Without the tag that a name has if it has no other.
pub fn untagged(template: &str) -> &str {
    template.strip_suffix(":default").unwrap_or(template)
}

/// The same text for all spellings of a template's name.
pub fn canonical(template: &str) -> &str {
    let name = untagged(template);
    if CONFIGURED.contains(&name) { CONFIGURED[0] } else { name }
}
