//! Puts blocks in shared copies. A process that runs a guest must never do this: the guest could take it over.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use rustix::fs::{FlockOperation, fcntl_lock};
use thawbox_protocol::monitor::{BlockPart, MemoryPlan, PageRequest};
use thawbox_snapshot::{BLOCK_PAGES, PAGE, Page};

use crate::loader::{receive_block, request};
use crate::shared::{BLOCK_BYTES, FILLED};
use crate::{Error, Mapping, PageBuffer, SharedCopies, SharedCopy};

/// Fillers take turns on a copy, so that clones which start together fill each block once. One that has waited this
/// often goes ahead, which is safe since all write the same bytes.
const LOCK_ATTEMPTS: u32 = 2000;
const LOCK_INTERVAL: Duration = Duration::from_millis(2);

/// Fills the copies of one plan, with what the supervisor sends on `S`.
pub struct Filler<S> {
    /// Where the copies are.
    pub copies: SharedCopies,
    /// Which block belongs in which.
    pub plan: MemoryPlan,
    /// It answers [`PageRequest`]s.
    pub source: S,
}

impl<S: Read + Write> Filler<S> {
    /// Shares the bases of `blocks`, as far as there is room. Whoever finds one missing afterwards loads it privately.
    pub fn fill(&mut self, blocks: &[u64]) -> Result<(), Error> {
        let mut buffer = PageBuffer::new(BLOCK_PAGES)?;
        for (index, name) in self.plan.copies.iter().enumerate() {
            let own = self.plan.blocks.iter().filter(|plan| plan.copy == Some(index));
            let mut wanted: Vec<_> =
                own.map(|plan| plan.number).filter(|block| blocks.contains(block)).collect();
            let open = || File::options().read(true).write(true).open(self.copies.0.join(name)).ok();
            let Some(copy) = (!wanted.is_empty()).then(open).flatten().map(SharedCopy) else { continue };
            for _ in 0..LOCK_ATTEMPTS {
                wanted.retain(|block| !copy.has(*block));
                if wanted.is_empty() || fcntl_lock(&copy.0, FlockOperation::NonBlockingLockExclusive).is_ok()
                {
                    break;
                }
                thread::sleep(LOCK_INTERVAL);
            }
            wanted.retain(|block| !copy.has(*block));
            if wanted.is_empty() || !self.copies.make_room(wanted.len() as u64 * BLOCK_BYTES) {
                continue;
            }
            let parts = wanted.iter().map(|block| (*block, BlockPart::Base)).collect();
            request(&mut self.source, &PageRequest::Send(parts))?;
            for block in wanted {
                buffer.as_flattened_mut().fill(0);
                receive_block(&mut self.source, &mut buffer)?;
                // It fails if others have taken the room, and the block then stays unfilled.
                let _ = store(&copy.0, block, &buffer);
            }
        }
        Ok(())
    }
}

fn store(file: &File, block: u64, content: &[Page]) -> io::Result<()> {
    let first = SharedCopy::first_page(block);
    // /dev/shm is usually mounted without huge pages. Linux makes one on request, once the range has a page.
    file.write_all_at(&content[content.len() - 1], (first + BLOCK_PAGES - 1) * PAGE as u64)?;
    let window = Mapping::new(BLOCK_PAGES).map_err(io::Error::other)?;
    window.map_file(0..BLOCK_PAGES, file, first, false).map_err(io::Error::other)?;
    window.collapse();
    file.write_all_at(content.as_flattened(), first * PAGE as u64)?;
    file.write_all_at(&[FILLED], block)
}
