//! A linked git worktree, whose `.git` is a file that names a folder elsewhere.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::Volume;

/// A longer file is not git's.
const MAX_POINTER_BYTES: u64 = 4096;

/// For each volume that is such a worktree, says what it takes for the guest to reach that folder.
///
/// The folder is never added unasked: it holds the history of all branches, and whoever wrote the file chose it.
pub fn advice(volumes: &[Volume]) -> impl Iterator<Item = String> {
    volumes.iter().filter_map(|volume| {
        let pointer = read_line(&volume.source.join(".git"))?;
        let own = Path::new(pointer.strip_prefix("gitdir: ")?);
        let common = own.join(read_line(&volume.source.join(own).join("commondir")).unwrap_or_default());
        let source = volume.source.join(&common).canonicalize().ok()?;
        let target = normalize(&volume.target.join(&common));
        let is_shared = volumes.iter().any(|other| {
            target.strip_prefix(&other.target).is_ok_and(|rest| other.source.join(rest) == source)
        });
        let mut steps = Vec::new();
        if !is_shared {
            steps.push(format!("add -v {:?}", format!("{}:{}:cow", source.display(), target.display())));
        }
        // Only root can enter this folder, and opening it unasked would expose what else is in it.
        if target.starts_with("/root") {
            steps.push("run `chmod o+x /root` there as root".into());
        }
        (!steps.is_empty() && source.join("objects").is_dir()).then(|| {
            let steps = steps.join(", and ");
            format!(
                "{:?} keeps its git history elsewhere; for git to work in the guest, {steps}",
                volume.source
            )
        })
    })
}

fn read_line(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().filter(|status| status.is_file() && status.len() <= MAX_POINTER_BYTES)?;
    Some(fs::read_to_string(path).ok()?.trim_end().into())
}

/// Resolves each `..` of an absolute path by name.
fn normalize(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(part);
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_that_would_be_under_roots_home_needs_that_opened_too() {
        let scratch = tempfile::tempdir().unwrap();
        let linked = scratch.path().join("linked");
        let history = scratch.path().join("history");
        fs::create_dir_all(history.join("objects")).unwrap();
        fs::create_dir(&linked).unwrap();
        fs::write(linked.join(".git"), "gitdir: ../history\n").unwrap();
        for (target, is_closed) in [("/work/linked", false), ("/root/linked", true)] {
            let advice = String::from_iter(advice(&[Volume::new(&linked, target)]));
            assert!(advice.contains("add -v"), "{advice}");
            assert_eq!(advice.contains("chmod o+x /root"), is_closed, "{advice}");
        }
    }
}
