//! Finds and runs the host's programs, free of the caller's environment.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::Error;

/// Debian's own folders, so that nothing in the caller's `PATH` stands in for a program.
const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// The Debian packages that [`crate::default_image`] needs and this host lacks.
pub fn missing_for_image() -> Vec<&'static str> {
    let mut needs = vec![("mmdebstrap", "mmdebstrap"), ("mount", "mount"), ("unshare", "util-linux")];
    if !rustix::process::geteuid().is_root() {
        needs.push(("newuidmap", "uidmap"));
    }
    missing(&needs)
}

/// The Debian packages that [`crate::format_disk`] needs and this host lacks.
pub(crate) fn missing_for_disk() -> Vec<&'static str> {
    missing(&[("mke2fs", "e2fsprogs")])
}

fn missing(programs_and_packages: &[(&str, &'static str)]) -> Vec<&'static str> {
    let installed = |program| PATH.split(':').any(|folder| Path::new(folder).join(program).is_file());
    programs_and_packages.iter().filter(|need| !installed(need.0)).map(|need| need.1).collect()
}

pub(crate) fn require(missing: Vec<&'static str>) -> Result<(), Error> {
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingPackages(missing)) }
}

/// A command that inherits no variable, working folder or input.
pub(crate) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH).current_dir("/").stdin(Stdio::null());
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_names_only_the_missing_packages() {
        let missing = missing(&[("no-such-a", "a"), ("sh", "dash"), ("no-such-b", "b")]);
        assert!(require(missing).unwrap_err().to_string().ends_with("`sudo apt-get install a b`"));
    }
}
