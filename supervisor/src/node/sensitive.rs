//! Refuses to share what would hand a guest the host.

use std::env;
use std::path::{Path, PathBuf};

use thawbox_api::Error;
use thawbox_api::config::Volume;

/// These, and whatever holds them, are refused. Folders in them are not.
const ROOTS: [&str; 7] = ["/home", "/root", "/var", "/usr", "/run", "/dev", "/dev/shm"];
/// What is in these is refused too.
const TREES: [&str; 4] = ["/etc", "/proc", "/sys", "/boot"];

/// The paths that a volume must not expose, unless the user insists.
pub struct SensitivePaths {
    roots: Vec<PathBuf>,
    trees: Vec<PathBuf>,
}

impl SensitivePaths {
    /// The system's and the user's, and thawbox's `own` folders.
    pub fn new(own: [&Path; 2]) -> Self {
        let home = env::home_dir();
        let own = own.map(Path::to_owned).into_iter().chain(thawbox_store::shared_memory_folder().ok());
        let roots = ROOTS.map(PathBuf::from).into_iter().chain(home.clone());
        let trees = TREES.map(PathBuf::from).into_iter().chain(home.map(|home| home.join(".ssh")));
        Self { roots: roots.map(real).collect(), trees: trees.chain(own).map(real).collect() }
    }

    pub fn check(&self, volumes: &[Volume]) -> Result<(), Error> {
        for Volume { source, .. } in volumes {
            if let Some(exposed) = exposure(source, &self.roots, &self.trees) {
                return Err(Error::Invalid(format!(
                    "refusing to share {source:?}, which would expose {exposed:?}; pass --allow-sensitive to insist"
                )));
            }
        }
        Ok(())
    }

    pub fn are_exposed_by(&self, folder: &Path) -> bool {
        exposure(folder, &self.roots, &self.trees).is_some()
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
        let roots = [PathBuf::from("/home/a")];
        let trees = ["/etc", "/home/a/.ssh", "/srv/x/state"].map(PathBuf::from);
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
