//! Finds the pages that differ from a guest's last save.
//!
//! KVM's dirty log would take the guest's huge pages away, and miss the devices' writes. The page tables tell more:
//! only a page that is private to this process can have changed, and only if it is not write-protected.
//!
//! A save protects what it finds, so that the next one need not look at it. But protecting a page costs the guest a
//! fault, and a few scattered pages change all the time. Those stay writable, and a fingerprint tells whether they
//! have changed again. Before Linux 6.7 no page is protected, and all have fingerprints.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::LazyLock;

use rustix::rand::{GetRandomFlags, getrandom};
use thawbox_snapshot::{BLOCK_PAGES, ChangeSink, Page, Pages, is_zero};
use xxhash_rust::xxh3::xxh3_64_with_secret;

use crate::{Error, Mapping, Pager};

/// A run of this many private pages is protected at once. A shorter one is once a save finds it unchanged.
const LONG_RUN: u64 = 32;

/// The *parent* is the last save that was committed, or else what the guest started from.
#[derive(Default)]
pub(crate) struct DirtyTracker {
    /// The parent's content of private pages, where it is known.
    pub fingerprints: BTreeMap<u64, u64>,
    /// The pages that the guest has freed since the last save.
    pub freed: Pages,
    uncommitted: Uncommitted,
}

/// What the saves since the parent have found.
#[derive(Default)]
struct Uncommitted {
    /// The next save must look at these again, though they may be protected by now.
    examined: Pages,
    freed: Pages,
    /// Those of the last save.
    fingerprints: Vec<(u64, u64)>,
}

/// With XXH3's public secret, anybody could write two pages that have one fingerprint.
pub(crate) static SECRET: LazyLock<[u8; 192]> = LazyLock::new(|| {
    let mut secret = [0; 192];
    getrandom(&mut secret, GetRandomFlags::empty()).expect("it does not fail for up to 256 bytes");
    secret
});

pub(crate) fn fingerprint(content: &Page) -> u64 {
    xxh3_64_with_secret(content, &*SECRET)
}

impl DirtyTracker {
    /// Tells `sink` how `mapping` differs from the parent.
    ///
    /// # Safety
    /// Nothing may write to the mapping meanwhile.
    #[expect(unsafe_code, reason = "reads guest memory in place")]
    pub unsafe fn save(
        &mut self,
        mapping: &Mapping,
        pager: Option<&Pager>,
        sink: &mut impl ChangeSink,
    ) -> Result<(), Error> {
        let examined = mapping.touched()?.private.union(&self.uncommitted.examined);
        let freed = std::mem::take(&mut self.freed).union(&self.uncommitted.freed);
        let mut absent = Vec::from_iter(freed.without(&examined).runs()).into_iter().peekable();
        self.uncommitted = Uncommitted { examined: examined.clone(), freed, fingerprints: Vec::new() };

        let pager = pager.filter(|pager| pager.can_protect);
        let mut to_protect = Pages::default();
        let mut send = || -> io::Result<()> {
            for run in examined.runs() {
                while let Some(zeros) = absent.next_if(|zeros| zeros.start < run.start) {
                    sink.zeroed(zeros)?;
                }
                let is_long = pager.is_some() && run.end - run.start >= LONG_RUN;
                // SAFETY: the caller has promised.
                for (number, content) in run.clone().zip(unsafe { mapping.content(run) }) {
                    let known = self.fingerprints.get(&number).copied();
                    let now = (known.is_some() || !is_long).then(|| fingerprint(content));
                    let is_unchanged = known.is_some() && known == now;
                    if pager.is_some() && (is_long || is_unchanged) {
                        to_protect.add(number..number + 1);
                    } else {
                        self.uncommitted.fingerprints.extend(now.map(|now| (number, now)));
                    }
                    if !is_unchanged && is_zero(content) {
                        sink.zeroed(number..number + 1)?;
                    } else if !is_unchanged {
                        sink.changed(number, content)?;
                    }
                }
            }
            absent.try_for_each(|zeros| sink.zeroed(zeros))
        };
        send().map_err(Error::memory("send the guest's memory"))?;
        if let Some(pager) = pager {
            protect(pager, mapping, &to_protect);
        }
        Ok(())
    }

    /// Makes the last save the parent of the next.
    pub fn commit(&mut self) {
        let Uncommitted { examined, freed, fingerprints } = std::mem::take(&mut self.uncommitted);
        let replaced = examined.union(&freed);
        self.fingerprints.retain(|page, _| !replaced.contains(*page));
        self.fingerprints.extend(fingerprints);
    }
}

/// A page that cannot be protected is only saved once more than it need be.
fn protect(pager: &Pager, mapping: &Mapping, pages: &Pages) {
    // Whole blocks, so that the mapping is not cut up further. None of them is missing, since each has a private page.
    for Range { start, end } in pages.blocks().runs() {
        let blocks = start * BLOCK_PAGES..end * BLOCK_PAGES;
        if pager.watch(mapping, blocks.clone()) {
            for run in pages.within(blocks) {
                pager.protect(mapping, run);
            }
        }
    }
}
