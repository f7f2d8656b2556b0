//! The folder of sandboxes. Whoever looks into it clears away those whose supervisor has died.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};
use thawbox_audit::Logs;
use thawbox_store::{IoContext, create_private};

use super::{Entry, Folder, Label, Library};
use crate::Error;

const ID_DIGITS: usize = 12;

#[derive(Clone)]
pub struct Registry {
    home: PathBuf,
}

/// The sole right to take folders' locks, so that one process's look is not mistaken for a supervisor.
struct Turn {
    _lock: File,
    folders: Vec<Folder>,
}

pub fn new_id() -> Result<String, Error> {
    random_hex(ID_DIGITS / 2)
}

/// Text that nobody can guess, with two digits for each of so many `bytes`.
pub fn random_hex(bytes: usize) -> Result<String, Error> {
    let mut random = vec![0; bytes];
    getrandom(&mut random[..], GetRandomFlags::empty()).map_err(Error::system("get random numbers"))?;
    Ok(random.iter().map(|byte| format!("{byte:02x}")).collect())
}

pub fn is_id(text: &str) -> bool {
    text.len() == ID_DIGITS && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Registry {
    pub fn new(home: &Path) -> Self {
        Self { home: home.to_owned() }
    }

    /// The sandboxes that exist.
    pub fn list(&self) -> Result<Vec<Folder>, Error> {
        Ok(self.take_turn()?.folders)
    }

    /// The sandbox with this id or name.
    pub fn find(&self, key: &str) -> Result<Folder, Error> {
        self.take_turn()?.find(key).cloned().ok_or_else(|| Error::NotFound("sandbox", key.into()))
    }

    /// The folder of the sandbox with this id, with no lock and no clearing.
    pub fn peek(&self, id: &str) -> Option<Folder> {
        let folder = Folder { path: self.path().join(id), id: id.into(), logs: self.logs() };
        (is_id(id) && folder.path.exists()).then_some(folder)
    }

    /// Makes the folder for a new sandbox.
    pub fn claim(&self, id: String, label: &Label) -> Result<Entry, Error> {
        let turn = self.take_turn()?;
        if let Some(name) = label.name.as_ref().filter(|name| turn.find(name).is_some()) {
            return Err(Error::NameTaken("sandbox", name.clone()));
        }
        let folder = Folder { path: self.path().join(&id), id, logs: self.logs() };
        fs::create_dir(&folder.path).doing("create", &folder.path)?;
        let entry = folder.lock()?.ok_or(Error::Starting(folder.id))?;
        entry.write_label(label)?;
        Ok(entry)
    }

    /// Takes the folder of a paused sandbox, unless it has a supervisor.
    pub fn reclaim(&self, folder: &Folder) -> Result<Option<Entry>, Error> {
        let _turn = self.take_turn()?;
        folder.lock()
    }

    pub fn logs(&self) -> Logs {
        Logs::new(self.home.join("audit"))
    }

    /// Removes the audit logs that are due, if that has not been done today.
    pub fn prune_logs(&self) {
        self.logs().prune(|id| self.path().join(id).exists());
    }

    /// Every folder, with no lock and no clearing.
    pub(super) fn folders(&self) -> Result<Vec<Folder>, Error> {
        let path = self.path();
        let mut folders = Vec::new();
        for entry in fs::read_dir(&path).doing("list", &path)? {
            let entry = entry.doing("list", &path)?;
            let id = entry.file_name().into_string().ok().filter(|name| is_id(name));
            folders.extend(id.map(|id| Folder { id, path: entry.path(), logs: self.logs() }));
        }
        Ok(folders)
    }

    fn take_turn(&self) -> Result<Turn, Error> {
        let path = self.path();
        create_private(&self.home)?;
        create_private(&path)?;
        let lock = File::open(&path).and_then(|file| file.lock().map(|()| file)).doing("lock", &path)?;
        let (mut folders, mut cleared) = (Vec::new(), false);
        for folder in self.folders()? {
            if folder.lock()?.is_some() && !folder.is_paused() {
                cleared = true;
            } else {
                folders.push(folder);
            }
        }
        if cleared {
            Library::new(&self.home).collect_unless_busy();
        }
        Ok(Turn { _lock: lock, folders })
    }

    fn path(&self) -> PathBuf {
        self.home.join("sandboxes")
    }
}

impl Turn {
    fn find(&self, key: &str) -> Option<&Folder> {
        let has_key = |folder: &&Folder| match is_id(key) {
            true => folder.id == key,
            false => folder.label().name.as_deref() == Some(key),
        };
        self.folders.iter().find(has_key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_taken_only_while_its_sandbox_exists() {
        let home = tempfile::tempdir().unwrap();
        let registry = Registry::new(home.path());
        let claim =
            || registry.claim(new_id().unwrap(), &Label { name: Some("web".into()), ..Label::default() });
        let entry = claim().unwrap();
        assert_eq!(registry.find("web").unwrap().id, entry.folder.id);
        assert!(matches!(claim(), Err(Error::NameTaken(..))));
        drop(entry);
        assert!(matches!(registry.find("web"), Err(Error::NotFound(..))));
        claim().unwrap();
    }

    #[test]
    fn a_folder_that_nobody_locks_is_cleared_and_a_strangers_file_is_not() {
        let home = tempfile::tempdir().unwrap();
        let registry = Registry::new(home.path());
        let (dead, notes) = (registry.path().join(new_id().unwrap()), registry.path().join("notes"));
        [&dead, &notes].into_iter().try_for_each(fs::create_dir_all).unwrap();
        assert!(registry.list().unwrap().is_empty());
        assert!(!dead.exists() && notes.exists());
    }
}
