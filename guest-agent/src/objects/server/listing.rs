//! Reading folders, a page at a time.

use std::sync::atomic::Ordering;
use std::time::Instant;

use rustix::io::Errno;
use thawbox_protocol::lock;
use thawbox_protocol::objects::{Op, Reply};

use super::entries::Description;
use super::table::Sighting;
use super::{Result, Server};

/// An open folder.
#[derive(Default)]
pub struct Listing {
    /// Those without a sighting come first: `.`, `..` and the files that the store does not have yet.
    entries: Vec<(String, Option<Sighting>)>,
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
        mut add: impl FnMut(&str, u64, &Description) -> bool,
    ) -> Result<()> {
        let (_names, listing) = (self.hold_names(), lock(&self.listings).get(&handle).cloned());
        let (listing, offset) = (listing.ok_or(Errno::BADF)?, offset as usize);
        let mut listing = lock(&listing);
        if offset == 0 || listing.entries.is_empty() {
            let own = [".", ".."].map(String::from).into_iter().chain(self.table().unstored(id));
            *listing = Listing { entries: own.map(|name| (name, None)).collect(), next: Some(String::new()) };
            self.extend(id, &mut listing)?;
        }
        loop {
            let mut has_added = false;
            let mut table = self.table();
            for (index, (name, sighting)) in listing.entries.iter().enumerate().skip(offset) {
                let (is_dot, mut sighting) = (index < 2, sighting.clone());
                // The name may have gone since.
                if let Some(sighting) = sighting.as_mut().filter(|sighting| sighting.asked < table.rearranged)
                {
                    sighting.expires = sighting.asked;
                }
                let child = match (sighting, table.child(id, name)) {
                    _ if is_dot => id,
                    (Some(sighting), _) => table.learn(id, name, sighting),
                    (None, Some(child)) => child,
                    (None, None) => continue,
                };
                if add(name, index as u64 + 1, &self.describe(&mut table, child)?) {
                    table.forget(child, 0);
                    return Ok(());
                } else if !is_dot {
                    table.remember(child);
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

    fn extend(&self, id: u64, listing: &mut Listing) -> Result<()> {
        let (path, after) = (self.table().path(id)?, listing.next.clone().unwrap_or_default());
        let asked = Instant::now();
        let Reply::Page { entries, next, validity } = self.client.ask(&path, Op::List { after })? else {
            return Err(Errno::IO);
        };
        let expires = Instant::now() + validity;
        let own = listing.entries.iter().take_while(|(_, sighting)| sighting.is_none()).count();
        for (name, entry) in entries {
            if listing.entries[..own].iter().all(|(listed, _)| *listed != name) {
                listing.entries.push((name, Some(Sighting { entry, asked, expires })));
            }
        }
        listing.next = next;
        Ok(())
    }
}
