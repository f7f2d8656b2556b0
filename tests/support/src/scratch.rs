//! A folder for a guest to work on, and ways to see what it has done there.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use thawbox_protocol::monitor::{HostPath, VolumeSpec};

/// A folder that holds `share`, and beside it `outside/secret`, which no guest may reach.
pub struct Scratch(TempDir);

impl Scratch {
    /// As [`Self::within`] the folder for temporary files.
    pub fn with(paths: &[&str]) -> Self {
        Self::within(&std::env::temp_dir(), paths)
    }

    /// A new one in `base`. Each of `paths` that ends in a slash is a folder, and
    /// any other is a file that holds its own path.
    pub fn within(base: &Path, paths: &[&str]) -> Self {
        let scratch = Self(tempfile::tempdir_in(base.canonicalize().unwrap()).unwrap());
        for path in ["share/", "outside/secret"].iter().chain(paths) {
            fs::create_dir_all(scratch.path(path.rsplit_once('/').unwrap().0)).unwrap();
            if !path.ends_with('/') {
                scratch.write(path, path);
            }
        }
        scratch
    }

    /// The absolute path of something in it.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    /// A writable volume with no limits, which has its folder's name.
    pub fn volume(&self, name: &str) -> VolumeSpec {
        let folder = self.path(name).as_path().into();
        VolumeSpec {
            name: name.into(),
            folder,
            file: None,
            writable: true,
            quota: None,
            hidden: vec![],
            read_only: vec![],
        }
    }

    /// A file's text.
    #[track_caller]
    pub fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap()
    }

    /// Makes or replaces a file.
    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(relative), content).unwrap();
    }

    /// Moves a file or a folder.
    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    /// Makes `link` lead to `target` by an absolute path.
    pub fn symlink(&self, link: &str, target: &str) {
        symlink(self.path(target), self.path(link)).unwrap();
    }

    /// The permissions, with the setuid, setgid and sticky bits.
    #[track_caller]
    pub fn mode(&self, relative: &str) -> u32 {
        self.path(relative).symlink_metadata().unwrap().mode() & 0o7777
    }

    /// Sets them.
    pub fn chmod(&self, relative: &str, mode: u32) {
        fs::set_permissions(self.path(relative), Permissions::from_mode(mode)).unwrap();
    }

    /// All that can be changed about a tree.
    pub fn fingerprint(&self, relative: &str) -> BTreeMap<PathBuf, String> {
        let mut all = BTreeMap::new();
        let mut ahead = vec![self.path(relative)];
        while let Some(path) = ahead.pop() {
            let stat = path.symlink_metadata().unwrap();
            if stat.is_dir() {
                ahead.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            }
            let content = stat.is_file().then(|| fs::read(&path).unwrap().escape_ascii().to_string());
            let times = (stat.mtime(), stat.mtime_nsec(), stat.ctime(), stat.ctime_nsec());
            all.insert(
                path,
                format!("{:?}", (stat.ino(), stat.mode(), stat.nlink(), stat.uid(), times, content)),
            );
        }
        all
    }

    /// How many of this process's descriptors lead into this folder. Other tests have theirs.
    pub fn descriptors(&self) -> usize {
        let open =
            fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.ok()?.path().read_link().ok());
        open.filter(|target| target.starts_with(self.0.path())).count()
    }
}

/// The paths for a volume's rules.
pub fn paths(texts: &[&str]) -> Vec<HostPath> {
    texts.iter().map(|text| Path::new(text).into()).collect()
}

impl Drop for Scratch {
    /// A guest may have left folders that their owner cannot empty.
    fn drop(&mut self) {
        let mut ahead = vec![self.0.path().to_owned()];
        while let Some(folder) = ahead.pop() {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            ahead.extend(folders.map(|entry| entry.path()));
        }
    }
}
