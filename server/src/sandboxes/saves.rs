//! Counts the snapshots that are being saved, so that saves which race cannot pass a tenant's ceiling together.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::error::ApiError;
use thawbox_protocol::lock;

/// The tenant and the name of each save that is under way.
#[derive(Default)]
pub struct PendingSaves(Mutex<Vec<(String, String)>>);

/// The right to save one snapshot. Keep it until the snapshot is stored, or the save has failed.
pub struct SavePermit<'a> {
    pending: &'a PendingSaves,
    save: (String, String),
}

impl PendingSaves {
    /// `stored` lists the names of the tenant's snapshots. To replace one of those is always allowed.
    pub fn begin(
        &self,
        tenant: &str,
        name: &str,
        ceiling: usize,
        stored: impl FnOnce() -> Result<BTreeSet<String>, ApiError>,
    ) -> Result<SavePermit<'_>, ApiError> {
        // While this is locked no permit is dropped, so a save that ends meanwhile is in one of the two lists.
        let mut pending = lock(&self.0);
        let mut names = stored()?;
        names.extend(pending.iter().filter(|(owner, _)| owner == tenant).map(|(_, name)| name.clone()));
        if !names.contains(name) && names.len() >= ceiling {
            return Err(ApiError::forbidden(format!(
                "you may have at most {ceiling} snapshots: delete one first"
            )));
        }
        let save = (tenant.to_owned(), name.to_owned());
        pending.push(save.clone());
        Ok(SavePermit { pending: self, save })
    }
}

impl Drop for SavePermit<'_> {
    fn drop(&mut self) {
        let mut pending = lock(&self.pending.0);
        if let Some(index) = pending.iter().position(|save| *save == self.save) {
            pending.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_counts_from_its_beginning_and_a_name_counts_once() {
        let saves = PendingSaves::default();
        let begin = |tenant, name| saves.begin(tenant, name, 2, || Ok(["old".to_owned()].into()));
        let first = begin("red", "new").unwrap();
        let again = begin("red", "new").unwrap();
        assert!(begin("red", "old").is_ok() && begin("blue", "other").is_ok());
        drop(first);
        assert!(begin("red", "other").is_err());
        drop(again);
        assert!(begin("red", "other").is_ok());
    }
}
