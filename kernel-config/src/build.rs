//! From source to a stripped `vmlinux`.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use tempfile::TempDir;
use thawbox_store::{Blob, Blobs, Digest, IoContext, Progress, ProgressBar};

use crate::Error;
use crate::config::{self, Config};
use crate::source::Source;
use crate::tools;

/// The build's environment. It fixes the user, host and time that Linux would otherwise record.
const VARIABLES: [(&str, &str); 5] = [
    ("ARCH", "x86_64"),
    ("KBUILD_BUILD_USER", "thawbox"),
    ("KBUILD_BUILD_HOST", "thawbox"),
    ("KBUILD_BUILD_VERSION", "1"),
    ("KBUILD_BUILD_TIMESTAMP", "Thu Jan  1 00:00:00 UTC 1970"),
];
/// About how many files thawbox's own options compile.
const EXPECTED_FILES: u64 = 1300;

/// A digest of this crate's own inputs to a build, for cache keys.
pub(crate) fn identity() -> Digest {
    let variables = VARIABLES.into_iter().flat_map(|(name, value)| [name, value]);
    Digest::of_parts(&variables.chain(config::own_lines()).map(str::as_bytes).collect::<Vec<_>>())
}

/// Builds a kernel with the user's `extra` options in the empty folder `work`, and adds it to `blobs`.
pub(crate) fn build(
    source: &Source,
    extra: &Config,
    work: &Path,
    blobs: &Blobs,
    progress: Progress,
) -> Result<Blob, Error> {
    let missing = tools::missing_packages();
    if !missing.is_empty() {
        return Err(Error::MissingPackages(missing));
    }
    let fallback = fallback_folder(work)?;
    let tree = source.unpack(fallback.as_ref().map_or(work, TempDir::path), progress)?;
    progress("configuring the kernel");
    check_known(&tree, extra)?;
    configure(&tree, &Config::own_with(extra)?)?;
    compile(&tree, progress)?;
    let mut strip = tools::command("strip", &tree);
    strip.arg("vmlinux");
    tools::run(strip, "strip the kernel")?;
    Ok(blobs.add_copy(&tree.join("vmlinux"))?)
}

/// A temporary folder to build in, if the path of `work` has special characters: Linux's makefiles paste their own
/// path into shell commands.
fn fallback_folder(work: &Path) -> Result<Option<TempDir>, Error> {
    let is_plain = |folder: &Path| {
        let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-".contains(byte);
        fs::canonicalize(folder)
            .io_context("locate", folder)
            .map(|path| path.as_os_str().as_bytes().iter().all(plain))
    };
    if is_plain(work)? {
        return Ok(None);
    }
    let temporary = env::temp_dir();
    if !is_plain(&temporary)? {
        return Err(Error::UnsafeBuildPath(temporary));
    }
    Ok(Some(
        TempDir::with_prefix_in("thawbox-kernel-", &temporary)
            .io_context("create a folder in", &temporary)?,
    ))
}

/// Kconfig ignores a misspelt option, and one that was to be turned off would even seem to have worked.
fn check_known(tree: &Path, extra: &Config) -> Result<(), Error> {
    if extra.names().next().is_none() {
        return Ok(());
    }
    let mut known = HashSet::new();
    let mut grep = tools::command("grep", tree);
    grep.args(["-rhoE", "--include=Kconfig*", r"^\s*(menu)?config\s+\w+", "."]);
    tools::run_watching(grep, "list the kernel's options", |line| {
        known.extend(line.split_whitespace().nth(1).map(|name| format!("CONFIG_{name}")));
        !line.starts_with("grep:")
    })?;
    let unknown: Vec<_> = extra.names().filter(|name| !known.contains(*name)).map(str::to_owned).collect();
    if unknown.is_empty() { Ok(()) } else { Err(Error::UnknownOptions(unknown)) }
}

fn configure(tree: &Path, wanted: &Config) -> Result<(), Error> {
    let path = tree.join(".config");
    let read = || fs::read_to_string(&path).io_context("read", &path);
    tools::run(make(tree, "tinyconfig"), "configure the kernel")?;
    fs::write(&path, Config::parse(&format!("{}\n{wanted}", read()?))?.to_string())
        .io_context("write", &path)?;
    tools::run(make(tree, "olddefconfig"), "configure the kernel")?;
    wanted.check_applied_in(&Config::parse(&read()?)?)
}

fn compile(tree: &Path, progress: Progress) -> Result<(), Error> {
    progress("compiling the guest's kernel, once: about seven minutes on two cores");
    let bar = ProgressBar::of_steps("compiling the kernel", EXPECTED_FILES, progress);
    let mut files = 0;
    tools::run_watching(make(tree, "vmlinux"), "compile the kernel", |line| {
        if line.starts_with("  CC ") && files + 1 < EXPECTED_FILES {
            files += 1;
            bar.advance(1);
        }
        // Other jobs go on after one has failed, and their lines would bury its message.
        ["  CC ", "  AS ", "  AR "].iter().any(|step| line.starts_with(step))
    })?;
    bar.advance(EXPECTED_FILES);
    Ok(())
}

fn make(tree: &Path, target: &str) -> Command {
    let jobs = thread::available_parallelism().map_or(1, usize::from);
    let mut make = tools::command("make", tree);
    make.envs(VARIABLES).arg(format!("--jobs={jobs}")).arg(target);
    make
}
