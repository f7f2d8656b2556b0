//! Refuses to share what would hand a guest the host.

use std::env;
use std::path::{Path, PathBuf};

use super::Host;
use crate::{Config, Error};

/// These, and whatever holds them, are refused. Folders in them are not.
const ROOTS: [&str; 7] = ["/home", "/root", "/var", "/usr", "/run", "/dev", "/dev/shm"];
/// What is in these is refused too.
const TREES: [&str; 4] = ["/etc", "/proc", "/sys", "/boot"];

impl Host {
    /// A copy of `config` that is valid, and may be used on this host.
    #[doc(hidden)]
    pub fn admit(&self, config: &Config) -> Result<Config, Error> {
        let config = config.checked()?;
        if config.volumes.is_empty() || config.allow_sensitive == Some(true) {
            return Ok(config);
        }
        let (roots, trees) = self.sensitive();
        for source in config.volumes.iter().map(|volume| &volume.source) {
            if let Some(exposed) = exposure(source, &roots, &trees) {
                return Err(Error::Invalid(format!(
                    "refusing to share {source:?}, which would expose {exposed:?}; pass --allow-sensitive to insist"
                )));
            }
        }
        Ok(config)
    }

    /// Whether `folder` could only be shared by insisting.
    pub(crate) fn is_sensitive(&self, folder: &Path) -> bool {
        let (roots, trees) = self.sensitive();
        exposure(folder, &roots, &trees).is_some()
    }

    fn sensitive(&self) -> (Vec<PathBuf>, Vec<PathBuf>) {
        let home = env::home_dir();
        let own = [
            Some(self.home.clone()),
            Some(self.cache.folder().into()),
            thawbox_store::shared_memory_folder().ok(),
        ];
        let roots = ROOTS.map(PathBuf::from).into_iter().chain(home.clone()).map(real).collect();
        let trees = TREES.map(PathBuf::from).into_iter().chain(home.map(|home| home.join(".ssh")));
        (roots, trees.chain(own.into_iter().flatten()).map(real).collect())
    }
}

fn exposure<'a>(source: &Path, roots: &'a [PathBuf], trees: &'a [PathBuf]) -> Option<&'a PathBuf> {
    let held = roots.iter().chain(trees).find(|sensitive| sensitive.starts_with(source));
    held.or_else(|| trees.iter().find(|tree| source.starts_with(tree)))
}

/// Resolves as much of a path as exists.
fn real(path: PathBuf) -> PathBuf {
    let resolved = path
        .ancestors()
        .find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)));
    resolved.unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_in_a_home_folder_may_be_shared_and_the_folder_itself_may_not() {
        let (roots, trees) =
            ([PathBuf::from("/home/a")], ["/etc", "/home/a/.ssh", "/srv/x/state"].map(PathBuf::from));
        for source in
            ["/", "/home", "/home/a", "/home/a/.ssh/key", "/etc/shadow", "/srv/x", "/srv/x/state/blobs"]
        {
            assert!(exposure(Path::new(source), &roots, &trees).is_some(), "{source}");
        }
        for source in ["/home/a/project", "/home/ab", "/etcetera", "/srv/x/statements"] {
            assert_eq!(exposure(Path::new(source), &roots, &trees), None, "{source}");
        }
    }
}
