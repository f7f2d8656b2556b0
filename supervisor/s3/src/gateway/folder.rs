//! The cache of one folder: one recent page of its keys, and its files' attributes.
//!
//! A look-up is answered from a page too, so that walking a folder costs a request for each page.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use thawbox_guest_protocol::s3::Entry;

use super::attributes::{self, Index};
use super::failure::Result;
use super::path::check_name;
use crate::listing::{self, Page};
use crate::{Bucket, Object};

type Entries = Vec<(String, Entry)>;

pub struct FolderCache {
    prefix: String,
    /// How long the page and the index stay valid.
    ttl: Duration,
    /// The page holds all keys that follow this one, up to its own end.
    after: String,
    page: Page,
    /// When the page and the index were asked for.
    listed: Option<Instant>,
    indexed: Option<Instant>,
    index: Index,
}

impl FolderCache {
    pub fn new(prefix: &str, ttl: Duration) -> Self {
        let page = Page { keys: BTreeMap::new(), until: None };
        let prefix = prefix.into();
        let after = String::new();
        let index = Index::default();
        Self { prefix, ttl, after, page, listed: None, indexed: None, index }
    }

    /// The age of the page or of the index, whichever is older.
    pub fn age(&self) -> Duration {
        self.listed.min(self.indexed).map_or(Duration::MAX, |time| time.elapsed())
    }

    /// A folder hides a file of the same name.
    pub fn find(&mut self, bucket: &Bucket, name: &str) -> Result<Option<Entry>> {
        if self.age() >= self.ttl {
            self.invalidate();
        }
        self.ensure_page(bucket, name)?;
        let file = self.entry(name);
        let as_folder = format!("{name}/");
        self.ensure_page(bucket, &as_folder)?;
        Ok(self.entry(&as_folder).or(file))
    }

    /// The entries that follow the key `after`, and the key after which more follow.
    pub fn list(&mut self, bucket: &Bucket, after: &str) -> Result<(Entries, Option<String>)> {
        if self.age() >= self.ttl || self.after != after {
            self.fetch(bucket, after)?;
        }
        let is_shown = |key: &&String| {
            check_name(key.strip_suffix('/').unwrap_or(key)).is_ok()
                && !self.page.keys.contains_key(&format!("{key}/"))
        };
        let describe = |key: &String| Some((key.trim_end_matches('/').to_owned(), self.entry(key)?));
        Ok((self.page.keys.keys().filter(is_shown).filter_map(describe).collect(), self.page.until.clone()))
    }

    /// Whether any key but `key` is known to keep the folder in existence.
    pub fn has_more_than(&self, key: &str) -> bool {
        self.page.keys.keys().any(|other| other != key)
    }

    /// Adds an object that has just been stored or seen. A key that ends in a slash has no object.
    pub fn insert(&mut self, key: &str, object: Option<Object>) {
        if self.covers(key) {
            self.page.keys.insert(key.into(), object);
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.page.keys.remove(key);
    }

    pub fn invalidate(&mut self) {
        self.listed = None;
    }

    pub fn update_index(&mut self, bucket: &Bucket, change: impl Fn(&mut Index)) -> Result<()> {
        if self.indexed.is_none_or(|time| time.elapsed() >= self.ttl) {
            self.fetch_page_with(bucket, attributes::NAME)?;
        }
        self.index.update(bucket, &self.prefix, change)
    }

    fn entry(&self, key: &str) -> Option<Entry> {
        Some(match self.page.keys.get(key)?.clone().filter(|_| !key.ends_with('/')) {
            None => Entry::Folder,
            Some(Object { version, size, stored }) => {
                Entry::File { attributes: self.index.get(key, &version), version, size, stored }
            }
        })
    }

    fn covers(&self, key: &str) -> bool {
        (self.after.is_empty() || self.after.as_str() < key)
            && self.page.until.as_deref().is_none_or(|until| key <= until)
    }

    fn ensure_page(&mut self, bucket: &Bucket, key: &str) -> Result<()> {
        if self.listed.is_some() && self.covers(key) { Ok(()) } else { self.fetch_page_with(bucket, key) }
    }

    fn fetch_page_with(&mut self, bucket: &Bucket, key: &str) -> Result<()> {
        let is_large = !self.after.is_empty() || self.page.until.is_some();
        let mut after = if is_large { just_before(key) } else { String::new() };
        loop {
            self.fetch(bucket, &after)?;
            match &self.page.until {
                Some(until) if until.as_str() < key => after = just_before(key).max(until.clone()),
                _ => return Ok(()),
            }
        }
    }

    fn fetch(&mut self, bucket: &Bucket, after: &str) -> Result<()> {
        let asked = Instant::now();
        self.listed = None;
        self.page = listing::list(bucket, &self.prefix, after, true)?;
        self.after = after.into();
        let listed_version = self.page.keys.get(attributes::NAME).and_then(Option::as_ref);
        let listed_version = listed_version.map(|object| &object.version);
        if self.covers(attributes::NAME) && listed_version == self.index.version.as_ref() {
            self.indexed = Some(asked);
        } else if self.covers(attributes::NAME) || self.indexed.is_none_or(|time| time.elapsed() >= self.ttl)
        {
            self.index = Index::fetch(bucket, &self.prefix)?;
            self.indexed = Some(asked);
        }
        self.listed = Some(asked);
        Ok(())
    }
}

/// A key in the same folder that sorts before `key`, with few others between.
fn just_before(key: &str) -> String {
    let mut before = key.to_owned();
    match before.pop() {
        Some('/' | '0') => before + ".~",
        Some(last @ '"'..='~') => format!("{before}{}~", char::from(last as u8 - 1)),
        _ => before,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_can_begin_just_before_any_key() {
        for key in ["a", "file-10", "folder/", "é", "x y", "!", "a~"] {
            let before = just_before(key);
            assert!(before.as_str() < key && !before.contains('/'), "{before:?} for {key:?}");
        }
    }
}
