//! Working sets that are learned from what a snapshot's starts touch.
//!
//! Each first command has a set of its own, made of the pages that most of its first few starts have touched. No
//! extra command runs for it. Those starts load nothing of what they are learning, since a page that has been
//! loaded counts as touched. The first few starts of a saved snapshot, whatever they run, also make its general set.
//!
//! The sets are kept in the cache, apart for each tenant, and never in a snapshot, which others may be given.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use thawbox_guest_protocol::agent::Bytes;
use thawbox_protocol::monitor::Tracing;
use thawbox_snapshot::{BLOCK_PAGES, Envelope, PAGE, Pages, WorkingSet, Workload, block_pages};
use thawbox_store::{Cache, Digest, IoContext, create_private};

use crate::Snapshot;
use crate::snapshot::SnapshotKind;

const ENVELOPE: Envelope = Envelope { name: "working set", magic: *b"THAWWSET", version: 1 };
/// How many starts a set is learned from.
const SAMPLES: usize = 3;
/// The most pages that a sample has of those that were written, which each clone copies, and of the other kinds.
const MAX_WRITTEN: usize = 4096;
const MAX_READ: usize = 16384;
/// The most sets that a tenant keeps. Those that were used longest ago go first.
const MAX_SETS: usize = 512;

/// What a guest will run first, as far as that is known.
#[derive(Clone, Debug, Default)]
pub struct FirstCommand {
    program: String,
    argv: Option<Digest>,
}

impl FirstCommand {
    /// The command with these arguments.
    pub fn of(argv: &[Bytes]) -> Self {
        let name = argv.first().and_then(|path| path.rsplit(|byte| *byte == b'/').next());
        let parts: Vec<_> = argv.iter().map(|argument| &argument[..]).collect();
        Self {
            program: String::from_utf8_lossy(name.unwrap_or_default()).into(),
            argv: Some(Digest::of_parts(&parts)),
        }
    }

    /// Some command of the program with this name.
    pub fn program(name: &str) -> Self {
        Self { program: name.into(), argv: None }
    }
}

/// The sets that still need a sample, which one start is to give them.
pub(crate) struct Lesson {
    files: Vec<PathBuf>,
    /// The pages that it is likely to write.
    written: Pages,
}

/// A file holds the samples so far, or else the finished set.
type Learned = Result<WorkingSet, Vec<WorkingSet>>;

/// What a start of `snapshot` loads ahead, and what it is to learn.
pub(crate) fn choose(
    cache: &Cache,
    snapshot: &Snapshot,
    tenant: Option<&str>,
    command: &FirstCommand,
    with_mounts: bool,
) -> (WorkingSet, Option<Lesson>) {
    let workload = Workload { program: command.program.clone(), with_mounts };
    let mut recorded = snapshot.manifest.working_set_for(&workload).cloned().unwrap_or_default();
    if snapshot.kind == SnapshotKind::Base && command.argv.is_none() {
        return (recorded, None);
    }
    let origin = &snapshot.manifest.memory[..snapshot.origin.memory];
    let folder = cache
        .folder()
        .join("working-sets")
        .join(tenant.map_or("none".into(), |name| Digest::of(name.as_bytes()).to_string()));
    let file = |command: &[u8]| {
        let layers: Vec<_> = origin.iter().map(|layer| layer.0).collect();
        folder.join(Digest::of_parts(&[layers.as_flattened(), &[with_mounts.into()], command]).to_string())
    };
    let own = file(command.argv.as_ref().map_or(b"unknown", |digest| &digest.0));
    let mut samples = match read(&own) {
        Ok(set) => return (set, None),
        Err(samples) => samples,
    };
    samples.push(recorded.clone());
    let mut files = vec![own];
    // A snapshot with more layers than its base has other pages free, and so writes to others than the base did.
    if origin.len() > 1 || snapshot.manifest.working_sets.is_empty() {
        let general = file(b"general");
        recorded = read(&general).unwrap_or_else(|others| {
            samples.extend(others);
            files.push(general);
            WorkingSet { written: Pages::default(), ..recorded }
        });
    }
    let written = samples.iter().fold(recorded.written.clone(), |all, set| all.union(&set.written));
    // A fork or a resumed guest is no sample of what it has grown from.
    (recorded, (origin.len() == snapshot.memory.len()).then_some(Lesson { files, written }))
}

impl Lesson {
    /// Only a block that is written loses its huge page, and so needs its pages listed one by one. Tracing the
    /// others would cost a guest that reads its heap a fault for every page.
    pub fn tracing(&self) -> Tracing {
        Tracing::Blocks(self.written.blocks().runs().collect())
    }

    /// Adds what a guest with `bytes` of memory has `touched`. It blocks. Of starts that do so at once, one may not count.
    pub fn learn(self, touched: &WorkingSet, bytes: u64) -> Result<(), thawbox_store::Error> {
        let end = bytes / PAGE as u64;
        let sample = WorkingSet {
            workload: Workload::default(),
            read: scattered(&touched.read, end, MAX_READ),
            written: scattered(&touched.written, end, MAX_WRITTEN),
            image: scattered(&touched.image, u32::MAX.into(), MAX_READ),
        };
        for path in &self.files {
            if let Err(mut samples) = read(path) {
                samples.push(sample.clone());
                write(path, &if samples.len() < SAMPLES { Err(samples) } else { Ok(majority(&samples)) })?;
            }
        }
        Ok(())
    }
}

/// The first `limit` of the `pages` before `end`. A whole block is left out: it is a huge page, which costs one
/// fault, and says nothing of what in it was used.
fn scattered(pages: &Pages, end: u64, limit: usize) -> Pages {
    let parts = pages.within(0..end).flat_map(|run| {
        let first = block_pages(run.start / BLOCK_PAGES);
        let last = block_pages((run.end - 1) / BLOCK_PAGES);
        let head = run.start..run.end.min(first.end);
        let tail = last.start.max(head.end)..run.end;
        [head, tail].into_iter().filter(|part| part.end.saturating_sub(part.start) < BLOCK_PAGES)
    });
    parts.flatten().take(limit).map(|page| page..page + 1).collect()
}

fn majority(samples: &[WorkingSet]) -> WorkingSet {
    let vote = |pages_of: fn(&WorkingSet) -> Pages| -> Pages {
        let mut votes = BTreeMap::<u64, usize>::new();
        for pages in samples.iter().map(pages_of) {
            for page in pages.runs().flatten() {
                *votes.entry(page).or_default() += 1;
            }
        }
        votes
            .into_iter()
            .filter(|(_, count)| 2 * count > samples.len())
            .map(|(page, _)| page..page + 1)
            .collect()
    };
    let written = vote(|set| set.written.clone());
    let read = vote(|set| set.read.union(&set.written)).without(&written);
    WorkingSet { workload: Workload::default(), read, written, image: vote(|set| set.image.clone()) }
}

/// A file that is missing or damaged has no samples.
fn read(path: &Path) -> Learned {
    let read = || {
        let mut file = File::open(path).ok()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        // This only decides which set is evicted first.
        let _ = file.set_modified(SystemTime::now());
        ENVELOPE.unwrap(&bytes, &path.display()).ok()
    };
    read().unwrap_or(Err(Vec::new()))
}

fn write(path: &Path, learned: &Learned) -> Result<(), thawbox_store::Error> {
    let folder = path.parent().unwrap_or(path);
    create_private(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder).io_context("create a file in", folder)?;
    file.write_all(&ENVELOPE.wrap(learned)).io_context("write", path)?;
    file.persist(path).io_context("create", path)?;

    let mut files: Vec<_> = fs::read_dir(folder).io_context("list", folder)?.flatten().collect();
    if files.len() > MAX_SETS {
        files.sort_by_cached_key(|file| file.metadata().and_then(|file| file.modified()).ok());
        for old in &files[..files.len() - MAX_SETS * 3 / 4] {
            // It fails if another start has removed it first.
            let _ = fs::remove_file(old.path());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_leaves_out_huge_pages_and_what_lies_past_its_limits() {
        let touched = Pages::from_iter([3..5, 510..1538, 2048..2560, 4000..u64::MAX]);
        assert_eq!(
            scattered(&touched, 4002, 100),
            Pages::from_iter([3..5, 510..512, 1536..1538, 4000..4002])
        );
        assert_eq!(scattered(&touched, 4002, 3), Pages::from_iter([3..5, 510..511]));
    }

    #[test]
    fn one_unusual_start_adds_nothing_to_a_set() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("set");
        for (read_end, written_end) in [(20, 3), (400, 9), (30, 2)] {
            assert!(read(&path).is_err());
            let touched = WorkingSet {
                read: Pages::from_iter(Some(written_end..read_end)),
                written: Pages::from_iter(Some(0..written_end)),
                ..WorkingSet::default()
            };
            Lesson { files: vec![path.clone()], written: Pages::default() }.learn(&touched, 1 << 30).unwrap();
        }
        let set = read(&path).unwrap();
        assert_eq!([set.written, set.read], [0..3, 3..30].map(|run| Pages::from_iter(Some(run))));
    }
}
