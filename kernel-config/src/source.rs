//! Linux's source: Debian's package, or a tarball.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use thawbox_store::{Digest, IoContext, Progress};

use crate::{Error, PACKAGE, tools};

pub(crate) enum Source {
    Debian { version: String },
    Tarball { path: PathBuf, digest: Digest },
}

impl Source {
    /// Hashes `tarball`, or without one, asks apt which version it offers.
    pub fn resolve(tarball: Option<&Path>) -> Result<Self, Error> {
        match tarball {
            Some(path) => {
                let digest = File::open(path).and_then(Digest::of_reader).io_context("read", path)?;
                Ok(Self::Tarball { path: path.to_owned(), digest })
            }
            None => Ok(Self::Debian { version: apt_version().ok_or(Error::NoPackage)? }),
        }
    }

    pub fn identity(&self) -> Digest {
        match self {
            // Debian never gives one version to two different packages.
            Self::Debian { version } => Digest::of_parts(&[PACKAGE.as_bytes(), version.as_bytes()]),
            Self::Tarball { digest, path: _ } => *digest,
        }
    }

    /// Unpacks the source somewhere in the empty folder `work`, and returns its top folder.
    pub fn unpack(&self, work: &Path, progress: Progress) -> Result<PathBuf, Error> {
        let tarball = match self {
            Self::Debian { version } => {
                progress(&format!("downloading {PACKAGE} {version}"));
                download(version, work)?
            }
            Self::Tarball { path, digest: _ } => path.clone(),
        };
        progress("unpacking the kernel's source");
        let tree = work.join("linux");
        fs::create_dir(&tree).io_context("create", &tree)?;
        let mut tar = tools::command("tar", &tree);
        tar.args(["--extract", "--no-same-owner", "--strip-components=1", "--file"]).arg(&tarball);
        tools::run(tar, "unpack the kernel's source")?;
        if tree.join("arch/x86/Kconfig").is_file() { Ok(tree) } else { Err(Error::NotLinux(tarball)) }
    }
}

fn apt_version() -> Option<String> {
    let output = Command::new("apt-cache").args(["show", "--no-all-versions", PACKAGE]).output();
    let output = output.inspect_err(|error| tracing::debug!(%error, "cannot run apt-cache")).ok()?;
    let record = String::from_utf8_lossy(&output.stdout);
    record.lines().find_map(|line| line.strip_prefix("Version: ")).map(str::to_owned)
}

/// Fetches the package, which takes no privileges, and returns the tarball that is in it.
fn download(version: &str, work: &Path) -> Result<PathBuf, Error> {
    // It keeps its environment, which may name a proxy.
    let mut apt = Command::new("apt-get");
    apt.current_dir(work).args(["download", "--quiet", &format!("{PACKAGE}={version}")]);
    tools::run(apt, "download the kernel's source (if it is not found, run `sudo apt-get update`)")?;

    // In a file's name, apt escapes the colon that follows an epoch.
    let package = format!("{PACKAGE}_{}_all.deb", version.replace(':', "%3a"));
    let mut dpkg = tools::command("dpkg-deb", work);
    dpkg.args(["--extract", &package, "package"]);
    tools::run(dpkg, "unpack the kernel's source package")?;
    Ok(work.join(format!("package/usr/src/{PACKAGE}.tar.xz")))
}
