//! Reading folders, a page at a time.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::Instant;

use rustix::io::Errno;
use thawbox_guest_protocol::s3::{Op, Reply};
use thawbox_protocol::lock;

use super::Server;
use super::metadata::ExpiringAttr;
use super::node::LookupResult;
use crate::fuse::Result;

/// An open folder.
#[derive(Default)]
pub struct Listing {
    /// Those without a lookup result come first: `.`, `..` and the files that the store does not have yet.
    entries: Vec<(String, Option<LookupResult>)>,
    /// The names that the pages to come must not add again.
    seen: HashSet<String>,
    /// When its first page was asked for.
    began: Option<Instant>,
    /// Where the next page begins, if there is one.
    next: Option<String>,
}

impl Server {
    pub fn open_listing(&self) -> u64 {
        let handle = self.next_listing.fetch_add(1, Ordering::Relaxed);
        lock(&self.listings).insert(handle, Default::default());
        handle
    }

    /// Gives `add` each entry from `offset` on, with the offset of the next, until it says that it is full.
    pub fn list(
        &self,
        id: u64,
        handle: u64,
        offset: u64,
        mut add: impl FnMut(&str, u64, &ExpiringAttr) -> bool,
    ) -> Result<()> {
        let _paths = self.lock_paths();
        let listing = lock(&self.listings).get(&handle).cloned();
        let listing = listing.ok_or(Errno::BADF)?;
        let offset = offset as usize;
        let mut listing = lock(&listing);
        if offset == 0 || listing.entries.is_empty() {
            let own = [".", ".."].map(String::from).into_iter().chain(self.table().unstored(id));
            listing.entries = own.map(|name| (name, None)).collect();
            self.begin(id, &mut listing)?;
        } else if listing.began < Some(self.table().restored_at) {
            // The guest has been restored since, so what has not been read yet is listed again.
            let own = listing.entries.iter().take_while(|(_, result)| result.is_none()).count();
            listing.entries.truncate(offset.max(own));
            self.begin(id, &mut listing)?;
        }
        loop {
            let mut has_added = false;
            let mut table = self.table();
            for (index, (name, result)) in listing.entries.iter().enumerate().skip(offset) {
                let is_dot = index < 2;
                let mut result = result.clone();
                // The name may have gone since.
                if let Some(result) =
                    result.as_mut().filter(|result| result.asked < table.last_removal_or_move)
                {
                    result.expires = result.asked;
                }
                let child = match (result, table.child(id, name)) {
                    _ if is_dot => id,
                    (Some(result), _) => table.merge_lookup(id, name, result),
                    (None, Some(child)) => child,
                    (None, None) => continue,
                };
                if add(name, index as u64 + 1, &self.describe(&mut table, child)?) {
                    table.forget(child, 0);
                    return Ok(());
                } else if !is_dot {
                    table.add_lookup(child);
                }
                has_added = true;
            }
            drop(table);
            if has_added || listing.next.is_none() {
                return Ok(());
            }
            self.extend(id, &mut listing)?;
        }
    }

    /// Gets the first page, from which the entries that the listing has already are left out.
    fn begin(&self, id: u64, listing: &mut Listing) -> Result<()> {
        listing.seen = listing.entries.iter().map(|(name, _)| name.clone()).collect();
        listing.next = Some(String::new());
        listing.began = Some(Instant::now());
        self.extend(id, listing)
    }

    fn extend(&self, id: u64, listing: &mut Listing) -> Result<()> {
        let path = self.table().path(id)?;
        let after = listing.next.clone().unwrap_or_default();
        let asked = Instant::now();
        let Reply::Page { entries, next, validity } = self.client.ask(&path, Op::List { after })? else {
            return Err(Errno::IO);
        };
        let expires = Instant::now() + validity;
        for (name, entry) in entries {
            if !listing.seen.contains(&name) {
                listing.entries.push((name, Some(LookupResult { entry, asked, expires })));
            }
        }
        listing.next = next;
        Ok(())
    }
}
