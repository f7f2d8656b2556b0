//! A read-ahead cache, which turns a guest's sequential reads into fewer, larger requests.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::{Bucket, Error, Precondition, lock};

const BLOCK: u64 = 8 << 20;
const MAX_CACHED_BLOCKS: usize = 4;
/// Linux asks for this much at once only while a file is read from end to end.
const SEQUENTIAL: u64 = 512 << 10;

/// A key, a version and the number of a block.
type Name = (String, String, u64);
/// Empty until it has arrived. Whoever fetches it holds the lock.
type Block = Arc<Mutex<Vec<u8>>>;

#[derive(Default)]
pub struct BlockCache(Mutex<VecDeque<(Name, Block)>>);

impl BlockCache {
    /// The part of `range` that this version of the object has.
    pub fn read(
        &self,
        bucket: &Bucket,
        key: &str,
        version: &str,
        range: Range<u64>,
    ) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        for number in range.start / BLOCK..range.end.div_ceil(BLOCK) {
            let whole = number * BLOCK..(number + 1).saturating_mul(BLOCK);
            let part = range.start.max(whole.start)..range.end.min(whole.end);
            let name = (key.into(), version.into(), number);
            let Some(block) = self.block(name, range.end - range.start >= SEQUENTIAL) else {
                bytes.extend(bucket.read(key, part, Precondition::Version(version))?);
                continue;
            };
            let mut block = lock(&block);
            if block.is_empty() {
                *block = bucket.read(key, whole.clone(), Precondition::Version(version))?;
            }
            let within = (part.start - whole.start) as usize..(part.end - whole.start) as usize;
            bytes.extend(block.get(within).unwrap_or_default());
        }
        Ok(bytes)
    }

    fn block(&self, name: Name, may_add: bool) -> Option<Block> {
        let mut kept = lock(&self.0);
        let known = kept.iter().position(|(other, _)| *other == name).and_then(|index| kept.remove(index));
        let (name, block) = known.or_else(|| may_add.then(|| (name, Block::default())))?;
        kept.push_front((name, block.clone()));
        kept.truncate(MAX_CACHED_BLOCKS);
        Some(block)
    }
}
