//! Single files and folders of a guest.
//!
//! A relative path starts from the image's working folder, or else from the user's home, and the empty path
//! is that folder. `~` is the user's home. `.` and `..` are resolved by the text alone, before any link.
//! What the guest cannot do to a file is an [`Error::File`].

mod content;
mod exchange;
mod info;
mod watcher;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use content::{Reader, Writer};
use exchange::{Exchange, bad_reply};
pub use info::Info;
use thawbox_api::Error;
use thawbox_guest_protocol::agent::{Bytes, Location};
pub use thawbox_guest_protocol::files::Kind;
use thawbox_guest_protocol::files::{Action, MAX_ENTRIES, Message, Request};
pub use thawbox_guest_protocol::files::{ChangeKind, Watch};
use thawbox_protocol::text::printable_path;
pub use watcher::{Change, Watcher};

use crate::Agent;

/// The most bytes that one call collects in memory.
const MAX_HELD: usize = 64 << 20;

/// A guest's files, as one of its users sees them.
#[derive(Clone)]
pub struct Files {
    agent: Agent,
    user: Option<String>,
    privileged: bool,
}

impl Files {
    pub(crate) fn new(agent: Agent) -> Self {
        Self { agent, user: None, privileged: false }
    }

    /// Whose permissions apply, and who owns what is created. The form and the default are as for commands.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Ignores permission bits, while what is created still belongs to the user. It has no effect in a
    /// sandbox without sudo.
    pub fn privileged(self) -> Self {
        Self { privileged: true, ..self }
    }

    /// Describes what is at `path`.
    pub async fn stat(&self, path: impl AsRef<Path>) -> Result<Info, Error> {
        self.begin(path.as_ref(), Action::Stat).await?.answers.info().await
    }

    /// Lists `depth` levels of a folder, sorted by name, with each folder directly followed by its contents.
    /// It follows no link but `path` itself, and leaves out the contents of inner folders that the user may
    /// not read. More than 100,000 entries are an error.
    pub async fn list(&self, path: impl AsRef<Path>, depth: u32) -> Result<Vec<Info>, Error> {
        self.list_within(path, depth, |_| Ok(())).await
    }

    /// As [`Self::list`], but it asks `reserve` for the bytes of memory that each entry takes.
    pub async fn list_within<E: From<Error>>(
        &self,
        path: impl AsRef<Path>,
        depth: u32,
        reserve: impl Fn(usize) -> Result<(), E>,
    ) -> Result<Vec<Info>, E> {
        let mut exchange = self.begin(path.as_ref(), Action::List(depth)).await?;
        let mut entries = Vec::new();
        let mut weight = 0;
        while entries.len() <= MAX_ENTRIES && weight <= MAX_HELD {
            let entry = match exchange.answers.next().await? {
                Message::Info(info) => Info::checked(*info)?,
                Message::End => return Ok(entries),
                _ => return Err(bad_reply().into()),
            };
            reserve(2 * size_of::<Info>() + entry.weight())?;
            weight += entry.weight();
            entries.push(entry);
        }
        let reason = format!("it has more than {MAX_ENTRIES} entries, or {} MiB of them", MAX_HELD >> 20);
        Err(cannot(ErrorKind::InvalidInput, "list", path.as_ref(), &reason).into())
    }

    /// Creates a folder and its parents. A folder that is there already is [`ErrorKind::AlreadyExists`], and
    /// anything else [`ErrorKind::NotADirectory`].
    pub async fn create_dir(&self, path: impl AsRef<Path>) -> Result<Info, Error> {
        self.begin(path.as_ref(), Action::CreateDir).await?.answers.info().await
    }

    /// Moves a file or a folder so that its path is `to`, whose parents are created. Across mounts it is
    /// copied, and removed only once all of it has arrived.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<Info, Error> {
        self.begin(from.as_ref(), Action::Rename(bytes(to.as_ref()))).await?.answers.info().await
    }

    /// Removes whatever is at `path`, if anything, with all that it holds. It follows no link.
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.begin(path.as_ref(), Action::Remove).await?.answers.end().await
    }

    /// Opens a regular file, to read it piece by piece.
    pub async fn open(&self, path: impl AsRef<Path>) -> Result<Reader, Error> {
        Reader::open(self.begin(path.as_ref(), Action::Read).await?).await
    }

    /// Reads a whole file. More than 64 MiB are [`ErrorKind::FileTooLarge`].
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>, Error> {
        let mut reader = self.open(path.as_ref()).await?;
        let mut content = Vec::new();
        while reader.info().size <= MAX_HELD as u64 && content.len() <= MAX_HELD {
            let Some(piece) = reader.next().await? else { return Ok(content) };
            content.extend(piece);
        }
        let reason = format!("it has more than {} MiB", MAX_HELD >> 20);
        Err(cannot(ErrorKind::FileTooLarge, "read", path.as_ref(), &reason))
    }

    /// Begins to write a file, whose parents are created, and whose labels are all replaced by `labels`. An
    /// existing file keeps its inode, owner and mode. This does not wait for the guest, so even a bad path
    /// is reported by the [`Writer`].
    pub async fn create(
        &self,
        path: impl AsRef<Path>,
        labels: &BTreeMap<String, String>,
    ) -> Result<Writer, Error> {
        let action = Action::Write(labels.clone().into_iter().collect());
        Ok(Writer::new(self.begin(path.as_ref(), action).await?))
    }

    /// Writes a whole file that has no labels, as [`Self::create`] does.
    pub async fn write(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<Info, Error> {
        let mut writer = self.create(path, &BTreeMap::new()).await?;
        writer.write(bytes).await?;
        writer.finish().await
    }

    /// Begins to watch a folder. Whatever happens after this has returned is reported.
    pub async fn watch(&self, path: impl AsRef<Path>, watch: Watch) -> Result<Watcher, Error> {
        Watcher::open(self.begin(path.as_ref(), Action::Watch(watch)).await?).await
    }

    async fn begin(&self, path: &Path, action: Action) -> Result<Exchange, Error> {
        let location = Location { path: bytes(path), user: self.user.clone() };
        Exchange::open(&self.agent, Request { location, privileged: self.privileged, action }).await
    }
}

fn bytes(path: &Path) -> Bytes {
    path.as_os_str().as_bytes().to_vec().into()
}

fn cannot(kind: ErrorKind, action: &str, path: &Path, reason: &str) -> Error {
    Error::File(kind, format!("cannot {action} {}: {reason}", printable_path(path)))
}
