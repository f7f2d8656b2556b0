//! A sandbox's folder as one value, for its move to another host.

use std::collections::BTreeMap;
use std::fs;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use thawbox_api::Error;
use thawbox_snapshot::Manifest;
use thawbox_store::{Digest, IoContext, create_private};

use crate::home::{SANDBOXES, file_names, unless_missing};
use crate::sandbox_dir::{COMMANDS, LAST_PAUSE, META, PAUSED, ROLLBACK, SERVER_RECORD};
use crate::{LockedSandboxDir, SandboxDir, SnapshotRecord};

/// A rename can move the record from either name to the other, and this order of reads finds it all the same.
const RECORDS: [&str; 3] = [PAUSED, LAST_PAUSE, PAUSED];
const OTHER_FILES: [&str; 3] = [META, ROLLBACK, SERVER_RECORD];

/// The files from which a sandbox can be resumed, by their paths in its folder. The layers are not among them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SandboxBundle(BTreeMap<String, ByteBuf>);

impl SandboxBundle {
    /// That of the sandbox in `dir`, unless it has neither a pause nor a last pause.
    pub fn read(dir: &SandboxDir) -> Result<Option<Self>, Error> {
        let mut files = BTreeMap::new();
        let commands = file_names(&dir.server_commands())?.into_iter().map(|pid| format!("{COMMANDS}/{pid}"));
        for name in RECORDS.into_iter().chain(OTHER_FILES).map(String::from).chain(commands) {
            let path = dir.path.join(&name);
            files.extend(
                unless_missing(fs::read(&path).io_context("read", &path))?.map(|bytes| (name, bytes.into())),
            );
        }
        Ok(RECORDS.iter().any(|name| files.contains_key(*name)).then_some(Self(files)))
    }

    /// Whether the sandbox was paused when it was read.
    pub fn is_paused(&self) -> bool {
        self.0.contains_key(PAUSED)
    }

    /// Differs with its content.
    pub fn digest(&self) -> Digest {
        Digest::of_parts(&Vec::from_iter(
            self.0.iter().flat_map(|(name, bytes)| [name.as_bytes(), &bytes[..]]),
        ))
    }

    /// The snapshots whose files it needs.
    pub fn manifests(&self) -> Result<Vec<Manifest>, Error> {
        let records = [PAUSED, LAST_PAUSE].into_iter().filter_map(|name| self.0.get(name));
        records.map(|bytes| Ok(SnapshotRecord::decode(bytes, &"the sandbox's pause")?.manifest)).collect()
    }

    /// Makes it the paused sandbox in `dir`. One that has run since, until this `crash`, is rolled back.
    pub fn install(mut self, dir: SandboxDir, crash: Option<&str>) -> Result<(), Error> {
        if let Some(record) = crash.and_then(|_| self.0.remove(PAUSED)) {
            self.0.insert(LAST_PAUSE.into(), record);
        }
        let is_known = |name: &str| match name.split_once('/') {
            Some((folder, pid)) => folder == COMMANDS && pid.parse::<u32>().is_ok(),
            None => RECORDS.contains(&name) || OTHER_FILES.contains(&name),
        };
        create_private(&dir.home.join(SANDBOXES))?;
        let locked = LockedSandboxDir::create_with(dir, |folder| {
            fs::create_dir(folder.join(COMMANDS))?;
            let mut files = self.0.iter().filter(|(name, _)| is_known(name));
            files.try_for_each(|(name, bytes)| fs::write(folder.join(name), bytes))
        })?;
        if let Some(rollback) = crash.map(|reason| locked.roll_back(reason)).transpose()?.flatten() {
            locked.audit_rollback(&rollback);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Home, SandboxDirs, SandboxMeta, Status};

    const ID: &str = "0123456789ab";

    #[test]
    fn a_pause_arrives_as_it_was_and_is_a_rollback_if_the_sandbox_has_run_since() {
        let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let [first, second, third] =
            folders.each_ref().map(|folder| SandboxDirs::new(&Home::new(folder.path())));
        let record = SnapshotRecord::decode(include_bytes!("../fixtures/record-1"), &"it").unwrap();
        let locked = first.create(ID, &SandboxMeta::default(), Some(b"{}")).unwrap();
        assert_eq!(SandboxBundle::read(&locked.dir).unwrap(), None);
        locked.set_paused(&record, false).unwrap();
        fs::create_dir(locked.dir.server_commands()).unwrap();
        fs::write(locked.dir.server_commands().join("7"), "tagged").unwrap();
        let bundle = SandboxBundle::read(&locked.dir).unwrap().unwrap();
        assert_eq!(bundle.manifests().unwrap(), std::slice::from_ref(&record.manifest));

        bundle.clone().install(second.dir(ID), None).unwrap();
        assert_eq!(SandboxBundle::read(&second.dir(ID)).unwrap().as_ref(), Some(&bundle));

        bundle.install(third.dir(ID), Some("its node was lost")).unwrap();
        let (dir, status) = third.get(ID).unwrap().unwrap();
        assert_eq!((status, dir.paused_record().unwrap()), (Status::Paused, Some(record)));
        assert_eq!(dir.rollback().unwrap().reason, "its node was lost");
    }
}
