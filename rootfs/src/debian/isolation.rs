//! Runs mmdebstrap as root, real or not, where it can leave nothing behind.

use std::fs;
use std::path::Path;
use std::process::Command;

use thawbox_store::IoContext;

use crate::{Error, programs};

/// A Debian system's owners go up to `nobody`, 65534.
const SUBORDINATE_IDS: u64 = 65536;
/// `SUB_UID_MIN` in Debian's `login.defs`.
const FIRST_SUBORDINATE_ID: u64 = 100_000;

/// An mmdebstrap command, still without the recipe. It dies with the thread that spawns it.
pub fn mmdebstrap(work: &Path) -> Result<Command, Error> {
    let is_root = rustix::process::geteuid().is_root();
    let trial = in_namespaces(is_root).arg("true").output().io_context("run", "setpriv")?;
    if trial.status.success() {
        let mut command = in_namespaces(is_root);
        command.arg("mmdebstrap");
        Ok(command)
    } else if is_root {
        // Root in a container. With nothing mounted in it, the work folder is safe to delete.
        let mut command = with_parent_death_signal();
        command.args(["mmdebstrap", "--skip=chroot/mount"]).env("TMPDIR", work);
        Ok(command)
    } else {
        let tables = ["/etc/subuid", "/etc/subgid"].map(|path| fs::read_to_string(path).unwrap_or_default());
        let answer = String::from_utf8_lossy(&trial.stderr).trim().to_owned();
        Err(Error::NoUserNamespace { answer, range: free_range(&tables.join("\n")) })
    }
}

fn with_parent_death_signal() -> Command {
    let mut command = programs::command("setpriv");
    command.args(["--pdeathsig", "KILL"]);
    command
}

fn in_namespaces(is_root: bool) -> Command {
    let mut command = with_parent_death_signal();
    command.args(["unshare", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]);
    if !is_root {
        command.args(["--map-auto", "--map-root-user"]);
    }
    command.args(["sh", "-c", include_str!("isolate.sh"), "isolate"]);
    command
}

/// A range above all those in `table`, whose lines are `USER:FIRST:COUNT`.
fn free_range(table: &str) -> String {
    let ends = table.lines().filter_map(|line| {
        let (first, count) = line.split_once(':')?.1.split_once(':')?;
        Some(u64::from(first.parse::<u32>().ok()?) + u64::from(count.parse::<u32>().ok()?))
    });
    let first = ends.fold(FIRST_SUBORDINATE_ID, u64::max);
    format!("{first}-{}", first + SUBORDINATE_IDS - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_suggested_ids_belong_to_nobody() {
        assert_eq!(free_range(""), "100000-165535");
        assert_eq!(free_range("b:165536:65536\n\n# note\na:100000:65536\n"), "231072-296607");
    }
}
