//! The host's programs: which of them a build needs, and how one is run.

use std::collections::VecDeque;
use std::env;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use thawbox_store::IoContext;

use crate::Error;

/// Each Debian package, and a program or header that shows it is there.
const PACKAGES: [(&str, &str); 9] = [
    ("bc", "bc"),
    ("binutils", "strip"),
    ("bison", "bison"),
    ("flex", "flex"),
    ("gcc", "gcc"),
    ("libc6-dev", "/usr/include/stdio.h"),
    ("libelf-dev", "/usr/include/gelf.h"),
    ("make", "make"),
    ("xz-utils", "xz"),
];
const TAIL_LINES: usize = 30;

/// The Debian packages that a build needs and this host lacks.
pub fn missing_packages() -> Vec<&'static str> {
    let path = env::var_os("PATH").unwrap_or_default();
    // Joining an absolute path yields that path.
    let present = |file: &str| env::split_paths(&path).any(|folder| folder.join(file).is_file());
    PACKAGES.into_iter().filter(|(_, file)| !present(file)).map(|(package, _)| package).collect()
}

/// A command that runs in `folder`, and sees none of the many variables that would alter a build.
pub(crate) fn command(program: &str, folder: &Path) -> Command {
    let kept = ["PATH", "HOME"].into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
    let mut command = Command::new(program);
    command.current_dir(folder).env_clear().envs(kept);
    command
}

/// Runs `command` in order to do `action`. If it fails, the error holds the last of its messages.
pub(crate) fn run(command: Command, action: &'static str) -> Result<(), Error> {
    run_watching(command, action, |_| false)
}

/// As [`run`], but offers each line to `consume`, which returns whether to leave it out of an error.
///
/// The lines come through a pipe, which also ends the command if this process is killed.
pub(crate) fn run_watching(
    mut command: Command,
    action: &'static str,
    mut consume: impl FnMut(&str) -> bool,
) -> Result<(), Error> {
    let program = PathBuf::from(command.get_program());
    let (reader, writer) = io::pipe().io_context("run", &program)?;
    command.stdin(Stdio::null()).stdout(writer.try_clone().io_context("run", &program)?).stderr(writer);
    let mut child = command.spawn().io_context("run", &program)?;
    // It holds the pipe's other end.
    drop(command);

    let mut tail = VecDeque::new();
    for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        if !consume(&line) {
            if tail.len() == TAIL_LINES {
                tail.pop_front();
            }
            tail.push_back(format!("  {line}"));
        }
    }
    let status = child.wait().io_context("wait for", &program)?;
    if status.success() {
        return Ok(());
    }
    let outcome = format!("{} ended with {status}", program.display());
    Err(Error::Step { action, outcome, tail: Vec::from(tail).join("\n") })
}
