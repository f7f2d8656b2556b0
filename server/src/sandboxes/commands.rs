//! The commands that were started through the server, until a client has been told of their end.
//!
//! Each is a file in the sandbox's folder, so the next server has them. A file starts with how much of stdout and of
//! stderr has gone to a client, as two little-endian `u64`s that are rewritten in place. [`CommandMeta`] follows, as JSON.
//! Nothing is synced: a power cut takes the commands too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use thawbox_protocol::lock;

const OFFSET_BYTES: usize = size_of::<u64>();

/// A command, as its client has described it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProcessConfig {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CommandMeta {
    /// `None` if it is too long to keep.
    pub config: Option<ProcessConfig>,
    pub tag: Option<String>,
    pub takes_input: bool,
    /// How much of stdout and of stderr has gone to a client.
    #[serde(skip)]
    pub delivered: [u64; 2],
}

/// A failure is logged. It costs a command its tag or its offsets, and never stops it.
pub struct CommandStore {
    folder: PathBuf,
    /// Held while offsets are compared and written.
    offsets_lock: Mutex<()>,
}

impl CommandStore {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, offsets_lock: Mutex::default() }
    }

    pub fn pids(&self) -> BTreeSet<u32> {
        let entries = self.log_failure(fs::read_dir(&self.folder)).into_iter().flatten();
        entries.filter_map(|entry| self.log_failure(entry)?.file_name().to_str()?.parse().ok()).collect()
    }

    pub fn get(&self, pid: u32) -> Option<CommandMeta> {
        let bytes = self.log_failure(fs::read(self.path(pid)))?;
        let (stdout, rest) = bytes.split_first_chunk()?;
        let (stderr, json) = rest.split_first_chunk()?;
        let meta = self.log_failure(serde_json::from_slice(json).map_err(io::Error::from))?;
        Some(CommandMeta { delivered: [*stdout, *stderr].map(u64::from_le_bytes), ..meta })
    }

    /// The newest command with this tag.
    pub fn find_tag(&self, tag: &str) -> Option<u32> {
        self.pids()
            .into_iter()
            .rfind(|pid| self.get(*pid).is_some_and(|meta| meta.tag.as_deref() == Some(tag)))
    }

    pub fn insert(&self, pid: u32, meta: &CommandMeta) {
        let write = || {
            // Its parent is not created, since the sandbox may have been removed.
            match fs::create_dir(&self.folder) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            let mut bytes = meta.delivered.map(u64::to_le_bytes).concat();
            serde_json::to_writer(&mut bytes, meta)?;
            fs::write(self.path(pid), bytes)
        };
        self.log_failure(write());
    }

    /// Notes that a client has had stdout (0) or stderr (1) up to `offset`, unless another has had more.
    pub fn note_delivered(&self, pid: u32, stream: usize, offset: u64) {
        let _lock = lock(&self.offsets_lock);
        let position = (stream * OFFSET_BYTES) as u64;
        let write = || {
            let file = File::options().read(true).write(true).open(self.path(pid))?;
            let mut stored = [0; OFFSET_BYTES];
            file.read_exact_at(&mut stored, position)?;
            file.write_all_at(&offset.max(u64::from_le_bytes(stored)).to_le_bytes(), position)
        };
        self.log_failure(write());
    }

    pub fn remove(&self, pid: u32) {
        self.log_failure(fs::remove_file(self.path(pid)));
    }

    /// After a rollback: only the commands that were `running` at the pause are left, and their output starts over.
    pub fn roll_back(&self, running: &BTreeSet<u32>) {
        for pid in self.pids() {
            match self.get(pid).filter(|_| running.contains(&pid)) {
                Some(meta) => self.insert(pid, &CommandMeta { delivered: [0; 2], ..meta }),
                None => self.remove(pid),
            }
        }
    }

    fn path(&self, pid: u32) -> PathBuf {
        self.folder.join(pid.to_string())
    }

    /// A missing file is no failure: the command is unknown, or its sandbox is gone.
    fn log_failure<T>(&self, result: io::Result<T>) -> Option<T> {
        if let Err(error) = &result
            && error.kind() != ErrorKind::NotFound
        {
            tracing::warn!(path = %self.folder.display(), %error, "command_not_kept");
        }
        result.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &[u8] = include_bytes!("../../fixtures/command-1");

    #[test]
    fn the_fixture_is_read_and_written_again() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("7"), FIXTURE).unwrap();
        let store = CommandStore::new(folder.path().into());
        let meta = store.get(7).unwrap();
        assert_eq!((meta.delivered, meta.takes_input, store.find_tag("web")), ([300, 2], true, Some(7)));
        store.insert(8, &meta);
        assert_eq!((fs::read(store.path(8)).unwrap(), store.find_tag("web")), (FIXTURE.into(), Some(8)));
    }

    #[test]
    fn offsets_only_rise_until_a_rollback() {
        let folder = tempfile::tempdir().unwrap();
        let store = CommandStore::new(folder.path().join("commands"));
        for pid in [7, 8] {
            store.insert(pid, &CommandMeta::default());
        }
        for (stream, offset) in [(0, 9), (1, 4), (0, 5)] {
            store.note_delivered(7, stream, offset);
        }
        assert_eq!(store.get(7).unwrap().delivered, [9, 4]);
        store.roll_back(&[7].into());
        assert_eq!((store.get(7), store.get(8)), (Some(CommandMeta::default()), None));
    }
}
