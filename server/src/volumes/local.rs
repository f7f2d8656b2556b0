//! A volume in the home folder. Guests write there too, so the kernel resolves each path inside the volume.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::Errno;
use thawbox_protocol::lock;
use thawbox_store::AtomicFile;
use thawbox_virtiofs::{BLOCK, cost, disk_usage};

use super::files::{Content, Entry, FILE_MODE, Files, Kind, split};
use super::trash::{Trash, proc_path};

/// For how long a measurement counts, as in a sandbox.
const REMEASURE: Duration = Duration::from_secs(10);

pub struct LocalFiles {
    root: PathBuf,
    quota: u64,
    trash: Trash,
    /// What the volume holds, and when that was measured. It is locked from a check until its change is made.
    usage: Mutex<Option<(u64, Instant)>>,
}

impl LocalFiles {
    pub fn new(root: PathBuf, quota: u64, trash: Trash) -> Self {
        Self { root, quota, trash, usage: Mutex::default() }
    }

    /// A link is followed as if the volume were the root.
    fn find(&self, path: &str, flags: OFlags) -> Result<OwnedFd, Errno> {
        let root = fs::open(&self.root, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
        fs::openat2(
            root,
            if path.is_empty() { "." } else { path },
            flags | OFlags::CLOEXEC,
            Mode::empty(),
            confined,
        )
    }

    /// The folder that holds `path`, and its name there.
    fn parent<'a>(&self, path: &'a str) -> Result<(OwnedFd, &'a str), Errno> {
        let (folder, name) = split(path);
        Ok((self.find(folder, OFlags::DIRECTORY)?, name))
    }

    /// Runs `change`, which adds `growth` bytes, unless they do not fit.
    fn spend(&self, growth: u64, change: impl FnOnce() -> Result<(), Errno>) -> Result<(), Errno> {
        let mut usage = lock(&self.usage);
        let fits = |used: u64| growth <= self.quota.saturating_sub(used);
        let (used, measured) =
            match usage.take().filter(|(used, time)| fits(*used) && time.elapsed() < REMEASURE) {
                Some(known) => known,
                None => (disk_usage(self.find("", OFlags::PATH)?.as_fd())?, Instant::now()),
            };
        if !fits(used) {
            return Err(Errno::DQUOT);
        }
        change().inspect(|()| *usage = Some((used + growth, measured)))
    }
}

impl Files for LocalFiles {
    fn stat(&self, path: &str) -> io::Result<Entry> {
        Ok(describe(&self.find(path, OFlags::PATH | OFlags::NOFOLLOW)?, "".as_ref())?)
    }

    fn list(&self, path: &str, visit: &mut dyn FnMut(&str, Entry) -> io::Result<()>) -> io::Result<()> {
        let folder = self.find(path, OFlags::DIRECTORY)?;
        for entry in Dir::read_from(&folder)? {
            let entry = entry?;
            // No request could name a file whose name is not UTF-8.
            let Ok(name) = entry.file_name().to_str() else { continue };
            match describe(&folder, name.as_ref()) {
                _ if [".", ".."].contains(&name) => {}
                Err(Errno::NOENT) => {}
                entry => visit(name, entry?)?,
            }
        }
        Ok(())
    }

    fn open(&self, path: &str) -> io::Result<Content> {
        // Opening a FIFO would wait, or wake its writer.
        let found = self.find(path, OFlags::PATH)?;
        let size = match describe(&found, "".as_ref())? {
            Entry { kind: Kind::File, size, .. } => size,
            Entry { kind: Kind::Folder, .. } => return Err(Errno::ISDIR.into()),
            _ => return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")),
        };
        let file = File::open(proc_path(found.as_fd()))?;
        let read = move |offset, length| {
            let mut bytes = vec![0; length as usize];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        Ok(Content { size, read: Box::new(read) })
    }

    fn write(&self, path: &str, content: AtomicFile, mode: Option<u32>, may_replace: bool) -> io::Result<()> {
        let (folder, name) = self.parent(path)?;
        let old = describe(&folder, name.as_ref()).ok().filter(|old| old.kind == Kind::File);
        let mode = mode.or(old.as_ref().map(|old| old.mode)).unwrap_or(FILE_MODE);
        content.file().set_permissions(Permissions::from_mode(mode))?;
        content.file().sync_all()?;
        let growth = (BLOCK + cost(content.file().metadata()?.len()))
            .saturating_sub(old.map_or(0, |old| BLOCK + cost(old.size)));
        let flags = if may_replace { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        self.spend(growth, || fs::renameat_with(CWD, content.path(), &folder, name, flags))?;
        Ok(fs::fsync(folder)?)
    }

    fn create_folder(&self, path: &str, mode: u32) -> io::Result<()> {
        let (folder, name) = self.parent(path)?;
        self.spend(BLOCK, || fs::mkdirat(&folder, name, Mode::RWXU))?;
        self.set_mode(path, mode)?;
        Ok(fs::fsync(folder)?)
    }

    fn set_mode(&self, path: &str, mode: u32) -> io::Result<()> {
        Ok(fs::chmod(proc_path(self.find(path, OFlags::PATH)?.as_fd()), Mode::from_raw_mode(mode))?)
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        if path.is_empty() {
            return if self.root.try_exists()? {
                self.trash.remove(CWD, self.root.as_os_str())
            } else {
                Ok(())
            };
        }
        let (folder, name) = self.parent(path)?;
        self.trash.remove(folder.as_fd(), name.as_ref())?;
        Ok(fs::fsync(folder)?)
    }
}

/// `name` in `folder`, or with no name, what the descriptor itself stands for.
fn describe(folder: &OwnedFd, name: &OsStr) -> Result<Entry, Errno> {
    let stat = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH)?;
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Folder,
        FileType::Symlink => Kind::Link,
        _ => Kind::Other,
    };
    let millis = |(seconds, nanos): (i64, u64)| {
        u64::try_from(seconds).unwrap_or(0).saturating_mul(1000).saturating_add(nanos / 1_000_000)
    };
    let times = [
        (stat.st_atime, stat.st_atime_nsec),
        (stat.st_mtime, stat.st_mtime_nsec),
        (stat.st_ctime, stat.st_ctime_nsec),
    ];
    let target = (kind == Kind::Link).then(|| fs::readlinkat(folder, name, Vec::new())).transpose()?;
    Ok(Entry {
        kind,
        size: stat.st_size as u64,
        mode: stat.st_mode & 0o777,
        times: times.map(millis),
        target: target.map(|target| target.to_string_lossy().into()),
    })
}
