//! The host's git repository that holds a volume, and the way in which git is run in it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use thawbox_protocol::text::printable;

use crate::Error;

/// What one run of git may spend on the guest's data.
const MAX_CPU_SECONDS: u64 = 600;
const MAX_MEMORY_BYTES: u64 = 2 << 30;
const MAX_MESSAGE_BYTES: u64 = 4096;
/// No program that the repository's configuration names is run, and no remote is asked for a missing object.
const SETTINGS: [&str; 3] = ["core.hooksPath=/dev/null", "core.fsmonitor=false", "protocol.allow=never"];
/// A git hook that runs thawbox sets these for a repository that may be another.
const INHERITED: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_QUARANTINE_PATH",
];

/// A repository with a work tree, and a folder in that.
#[derive(Clone, Debug)]
pub struct Repository {
    pub(crate) top: PathBuf,
    /// The folder's path from the top.
    pub(crate) prefix: PathBuf,
    git_folder: PathBuf,
}

/// A run of git.
pub(crate) struct Git<'a> {
    command: Command,
    name: &'static str,
    input: &'a [u8],
    input_file: Option<File>,
    other_success: i32,
}

impl Repository {
    /// The one in which `git apply` would find itself if it were run in `folder`. This blocks.
    pub fn find(folder: &Path) -> Result<Self, Error> {
        let top = Git::new(folder, &["rev-parse", "--show-toplevel"]).path()?;
        let git_folder = Git::new(folder, &["rev-parse", "--absolute-git-dir"]).path()?;
        let real = folder.canonicalize().map_err(|cause| Error::base(folder, cause))?;
        let prefix = real
            .strip_prefix(&top)
            .map_err(|_| Error::base(folder, io::Error::other("it is outside the work tree")))?;
        Ok(Self { prefix: prefix.into(), top, git_folder })
    }

    pub(crate) fn git<'a>(&self, arguments: &[&'static str]) -> Git<'a> {
        Git::new(&self.top, arguments).env("GIT_DIR", &self.git_folder).work_tree(&self.top)
    }
}

impl<'a> Git<'a> {
    fn new(folder: &Path, arguments: &[&'static str]) -> Self {
        let mut command = Command::new("git");
        command.current_dir(folder).arg("--no-replace-objects").env("GIT_NO_LAZY_FETCH", "1");
        command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting])).args(arguments);
        for name in INHERITED {
            command.env_remove(name);
        }
        Self { command, name: arguments[0], input: &[], input_file: None, other_success: 0 }
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn work_tree(mut self, folder: &Path) -> Self {
        self.command.current_dir(folder);
        self.env("GIT_WORK_TREE", ".")
    }

    pub fn input(self, input: &'a [u8]) -> Self {
        Self { input, ..self }
    }

    pub fn input_file(self, file: File) -> Self {
        Self { input_file: Some(file), ..self }
    }

    /// Takes this exit status for a success too.
    pub fn succeeds_with(self, other_success: i32) -> Self {
        Self { other_success, ..self }
    }

    /// Runs it, and returns its output.
    pub fn text(self) -> Result<String, Error> {
        self.stream(|output| io::read_to_string(output).map_err(Error::NoGit))
    }

    /// Runs it, and returns the one path that it prints.
    pub fn path(self) -> Result<PathBuf, Error> {
        let mut line = Vec::new();
        self.stream(|output| output.read_to_end(&mut line).map_err(Error::NoGit))?;
        line.pop();
        Ok(OsString::from_vec(line).into())
    }

    /// Runs it while `read` takes its output. If `read` fails, git is killed.
    pub fn stream<T>(mut self, read: impl FnOnce(&mut dyn BufRead) -> Result<T, Error>) -> Result<T, Error> {
        let mut input = self.input_file.map_or_else(tempfile::tempfile, Ok).map_err(Error::Spool)?;
        input.write_all(self.input).and_then(|()| input.rewind()).map_err(Error::Spool)?;
        let mut messages = tempfile::tempfile().map_err(Error::Spool)?;
        let (output, writer) = io::pipe().map_err(Error::NoGit)?;
        let stderr = Stdio::from(messages.try_clone().map_err(Error::Spool)?);
        let mut child =
            self.command.stdin(input).stdout(writer).stderr(stderr).spawn().map_err(Error::NoGit)?;
        // It holds the pipe's other end.
        drop(self.command);
        for (resource, limit) in [(Resource::Cpu, MAX_CPU_SECONDS), (Resource::Data, MAX_MEMORY_BYTES)] {
            let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
            // It fails if git has ended, or has a lower limit already.
            if let Err(error) = prlimit(Some(Pid::from_child(&child)), resource, limit) {
                tracing::debug!(%error, ?resource, "cannot limit git's resources");
            }
        }
        let result = read(&mut BufReader::new(output));
        if result.is_err()
            && let Err(error) = child.kill()
        {
            tracing::debug!(%error, "cannot kill git");
        }
        let status = child.wait().map_err(Error::NoGit)?;
        if result.is_err() || status.success() || status.code() == Some(self.other_success) {
            return result;
        }
        let mut message = Vec::new();
        messages
            .rewind()
            .and_then(|()| messages.take(MAX_MESSAGE_BYTES).read_to_end(&mut message))
            .map_err(Error::Spool)?;
        let lines = Vec::from_iter(String::from_utf8_lossy(&message).lines().map(printable));
        let cause = if lines.is_empty() { status.to_string() } else { lines.join("; ") };
        Err(Error::Git { command: self.name, cause })
    }
}
