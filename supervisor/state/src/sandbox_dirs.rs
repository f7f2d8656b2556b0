//! Finds and creates sandboxes' folders. Only a listing, and the search for a name without a link, read more than one.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::time::Duration;

use thawbox_api::Error;
use thawbox_api::config::check_name;
use thawbox_api::id::{complete_id, is_id, is_id_prefix};
use thawbox_store::{IoContext, create_private};

use crate::home::{
    FileLock, NAMES, SANDBOXES, file_names, is_older, lock_file, open_private, unless_missing,
};
use crate::locked_dir::log_failure;
use crate::{Home, LockedSandboxDir, SandboxDir, SandboxMeta, Status};

/// Its presence in `names/` says that every sandbox has its link. The first release made none.
const INDEXED: &str = ".indexed";
/// A hidden folder that is this old belongs to a process that has died.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// All sandboxes of a home folder. Looking one up also cleans up after its supervisor, if that has died.
#[derive(Clone)]
pub struct SandboxDirs(Home);

impl SandboxDirs {
    /// Those in `home`.
    pub fn new(home: &Home) -> Self {
        Self(home.clone())
    }

    /// The sandbox with this id, name or unique prefix of an id, and its status, which is never [`Status::Gone`].
    pub fn find(&self, id_or_name: &str) -> Result<(SandboxDir, Status), Error> {
        let found = if is_id(id_or_name) {
            self.get(id_or_name)?
        } else if check_name("sandbox", id_or_name).is_ok() {
            // The first release made no links, so a name that has none is searched for.
            let search = || Ok(self.list()?.into_iter().find(|(dir, _)| has_name(dir, id_or_name)));
            self.named(id_or_name)?.map_or_else(search, |found| Ok::<_, Error>(Some(found)))?
        } else {
            None
        };
        let found =
            if found.is_none() && is_id_prefix(id_or_name) { self.with_prefix(id_or_name)? } else { found };
        found.ok_or_else(|| Error::NotFound("sandbox", id_or_name.into()))
    }

    fn with_prefix(&self, prefix: &str) -> Result<Option<(SandboxDir, Status)>, Error> {
        let Some(id) = complete_id(prefix, file_names(&self.0.join(SANDBOXES))?)? else { return Ok(None) };
        // A script that removes `cafe` twice must not remove another sandbox the second time.
        let was_name = self.0.audit_logs().list()?.iter().any(|log| log.name.as_deref() == Some(prefix));
        if was_name { Ok(None) } else { self.get(&id) }
    }

    /// As [`Self::find`], for an id only, and for a caller that expects it may be gone.
    pub fn get(&self, id: &str) -> Result<Option<(SandboxDir, Status)>, Error> {
        if !is_id(id) {
            return Ok(None);
        }
        let dir = SandboxDir::new(&self.0, id);
        let status = LockedSandboxDir::probe(&dir, drop)?;
        Ok((status != Status::Gone).then_some((dir, status)))
    }

    /// Where the folder of the sandbox `id` is, or is going to be. It is not looked at.
    pub fn dir(&self, id: &str) -> SandboxDir {
        SandboxDir::new(&self.0, id)
    }

    /// Every sandbox.
    pub fn list(&self) -> Result<Vec<(SandboxDir, Status)>, Error> {
        let folder = self.0.join(SANDBOXES);
        let mut found = Vec::new();
        for name in file_names(&folder)? {
            found.extend(self.get(&name)?);
            let path = folder.join(&name);
            if name.strip_prefix('.').is_some_and(is_id) && is_older(&path, ABANDONED_AFTER) {
                log_failure(&path, fs::remove_dir_all(&path));
            }
        }
        Ok(found)
    }

    /// Makes the folder for a new sandbox. Fails if its name is taken.
    pub fn create(
        &self,
        id: &str,
        meta: &SandboxMeta,
        server_record: Option<&[u8]>,
    ) -> Result<LockedSandboxDir, Error> {
        create_private(self.0.path())?;
        create_private(&self.0.join(SANDBOXES))?;
        let _names = meta.name.as_deref().map(|name| self.reserve_name(name, id)).transpose()?;
        LockedSandboxDir::create(SandboxDir::new(&self.0, id), meta, server_record)
    }

    /// Takes the folder of a paused sandbox, to resume or remove it.
    pub fn lock_paused(&self, id: &str) -> Result<LockedSandboxDir, Error> {
        let mut locked = None;
        let status = LockedSandboxDir::probe(&SandboxDir::new(&self.0, id), |taken| locked = Some(taken))?;
        locked.ok_or_else(|| match status {
            Status::Gone => Error::NotFound("sandbox", id.into()),
            _ => Error::NotPaused(id.into()),
        })
    }

    fn named(&self, name: &str) -> Result<Option<(SandboxDir, Status)>, Error> {
        let link = self.0.join(NAMES).join(name);
        let Some(id) = unless_missing(fs::read_link(&link).io_context("read", &link))? else {
            return Ok(None);
        };
        self.get(&id.to_string_lossy())
    }

    /// Points `name` at `id`. The folder must exist before the returned lock is dropped.
    fn reserve_name(&self, name: &str, id: &str) -> Result<FileLock, Error> {
        let names = self.0.join(NAMES);
        let lock = lock_file(Ok(open_private(&names)?), &names)?;
        let link = |name: &str, id: &str| {
            check_name("sandbox", name)?;
            let path = names.join(name);
            unless_missing(fs::remove_file(&path).io_context("remove", &path))?;
            Ok::<_, Error>(symlink(id, &path).io_context("create", &path)?)
        };
        let indexed = names.join(INDEXED);
        if !indexed.exists() {
            for (dir, _) in self.list()? {
                if let Some(name) = dir.meta().name {
                    link(&name, &dir.id)?;
                }
            }
            File::create(&indexed).io_context("create", &indexed)?;
        }
        if self.named(name)?.is_some() {
            return Err(Error::NameTaken("sandbox", name.into()));
        }
        link(name, id).map(|()| lock)
    }
}

fn has_name(dir: &SandboxDir, name: &str) -> bool {
    dir.meta().name.as_deref() == Some(name)
}

#[cfg(test)]
mod tests {
    use thawbox_api::id::new_id;

    use super::*;
    use crate::SnapshotRecord;

    fn create(dirs: &SandboxDirs, name: &str) -> Result<LockedSandboxDir, Error> {
        dirs.create(&new_id()?, &SandboxMeta { name: Some(name.into()), ..SandboxMeta::default() }, None)
    }

    fn record() -> SnapshotRecord {
        SnapshotRecord::decode(include_bytes!("../fixtures/record-1"), &"it").unwrap()
    }

    #[test]
    fn a_name_is_taken_only_while_its_sandbox_exists() {
        let home = tempfile::tempdir().unwrap();
        let dirs = SandboxDirs::new(&Home::new(home.path()));
        let locked = create(&dirs, "web").unwrap();
        assert_eq!(dirs.find("web").unwrap().0.id, locked.dir.id);
        assert!(matches!(create(&dirs, "web"), Err(Error::NameTaken(..))));
        locked.remove("it was removed").unwrap();
        assert!(matches!(dirs.find("web"), Err(Error::NotFound(..))));
        drop(create(&dirs, "web").unwrap());
        create(&dirs, "web").expect("the supervisor that had the name has died");
    }

    #[test]
    fn a_unique_prefix_serves_as_an_id_unless_it_is_short_or_has_been_a_name() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::new(folder.path());
        let dirs = SandboxDirs::new(&home);
        let ids = ["abcd00000000", "abcd11111111", "cafe00000000", "db0000000000"];
        let _locked = ids.map(|id| dirs.create(id, &SandboxMeta::default(), None).unwrap());
        assert_eq!(["abcd1", "cafe"].map(|prefix| dirs.find(prefix).unwrap().0.id), ids[1..3]);
        assert!(matches!(dirs.find("abcd"), Err(Error::Invalid(_))));
        let mut log = home.audit_logs().append("000000000000", u64::MAX).unwrap();
        log.write(
            thawbox_audit::Source::Supervisor,
            thawbox_audit::CREATE,
            serde_json::json!({ "name": "cafe" }),
        );
        for name in ["cafe", "db"] {
            assert!(matches!(dirs.find(name), Err(Error::NotFound(..))));
        }
    }

    #[test]
    fn a_paused_sandbox_of_the_first_release_keeps_its_name() {
        let home = tempfile::tempdir().unwrap();
        let old = home.path().join("sandboxes/0123456789ab");
        fs::create_dir_all(&old).unwrap();
        fs::write(old.join("label.json"), include_bytes!("../fixtures/label.json")).unwrap();
        fs::write(old.join("paused"), include_bytes!("../fixtures/record-1")).unwrap();
        let dirs = SandboxDirs::new(&Home::new(home.path()));
        assert_eq!(dirs.find("work").unwrap().1, Status::Paused);
        assert!(matches!(create(&dirs, "work"), Err(Error::NameTaken(..))));
    }

    #[test]
    fn a_folder_that_nobody_locks_is_cleared_and_a_strangers_file_is_not() {
        let home = tempfile::tempdir().unwrap();
        let [dead, notes] = ["0123456789ab", "notes"].map(|name| home.path().join(SANDBOXES).join(name));
        [&dead, &notes].into_iter().try_for_each(fs::create_dir_all).unwrap();
        assert!(SandboxDirs::new(&Home::new(home.path())).list().unwrap().is_empty());
        assert!(!dead.exists() && notes.exists());
    }

    #[test]
    fn a_resumed_sandbox_whose_supervisor_dies_goes_back_to_its_pause_and_says_so() {
        let home = tempfile::tempdir().unwrap();
        let dirs = SandboxDirs::new(&Home::new(home.path()));
        let locked = create(&dirs, "web").unwrap();
        let id = locked.dir.id.clone();
        locked.set_paused(&record(), false).unwrap();
        locked.release();

        let locked = dirs.lock_paused(&id).unwrap();
        locked.set_resumed().unwrap();
        assert!(matches!(dirs.lock_paused(&id), Err(Error::NotPaused(_))));
        drop(locked);

        let (dir, status) = dirs.find("web").unwrap();
        assert_eq!((status, dir.paused_record().unwrap()), (Status::Paused, Some(record())));
        assert_eq!(dir.rollback().unwrap().paused_at, record().meta.created);
        let log = fs::read_to_string(home.path().join(format!("audit/{id}.jsonl"))).unwrap();
        assert!(log.contains(r#""event":"rollback""#) && log.contains(&record().meta.created), "{log}");
    }

    #[test]
    fn one_sandbox_is_created_found_and_removed_without_a_look_at_the_others() {
        let home = tempfile::tempdir().unwrap();
        let dirs = SandboxDirs::new(&Home::new(home.path()));
        let dead = create(&dirs, "other").unwrap().dir;
        let locked = create(&dirs, "web").unwrap();
        dirs.find("web").unwrap();
        locked.remove("it was removed").unwrap();
        assert!(dead.path.exists(), "a look at it would have cleared it");
    }
}
