//! The real machine's programs that the emulated host depends on.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::fs::{Access, access};

use crate::Error;

/// A program and the Debian package that has it.
#[derive(Clone, Copy)]
pub(crate) struct Program {
    name: &'static str,
    package: &'static str,
}

pub(crate) const QEMU: Program = Program { name: "qemu-system-x86_64", package: "qemu-system-x86" };
pub(crate) const MKE2FS: Program = Program { name: "mke2fs", package: "e2fsprogs" };
pub(crate) const APT_CACHE: Program = Program { name: "apt-cache", package: "apt" };
pub(crate) const APT_GET: Program = Program { name: "apt-get", package: "apt" };
pub(crate) const DPKG_DEB: Program = Program { name: "dpkg-deb", package: "dpkg" };

/// The Debian packages that the emulated host needs to run and this machine lacks.
pub fn missing_packages() -> Vec<&'static str> {
    let missing = [QEMU, MKE2FS].into_iter().filter(|program| program.find().is_err());
    missing.map(|program| program.package).collect()
}

impl Program {
    /// Looks in `PATH`, and then in the system's folders, which an ordinary user's `PATH` may lack.
    pub(crate) fn find(self) -> Result<PathBuf, Error> {
        env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .filter(|folder| folder.is_absolute())
            .chain(["/usr/bin", "/usr/sbin", "/sbin"].map(PathBuf::from))
            .map(|folder| folder.join(self.name))
            .find(|path| access(path, Access::EXEC_OK).is_ok() && path.is_file())
            .ok_or(Error::MissingProgram { program: self.name, package: self.package })
    }

    /// Runs it to its end and returns its stdout. `hint` is the advice to give if it fails.
    pub(crate) fn run(
        self,
        hint: &'static str,
        configure: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<String, Error> {
        let failed = |output| Error::Program { program: self.name, hint, output };
        let mut command = Command::new(self.find()?);
        configure(command.env("LC_ALL", "C").stdin(Stdio::null()));
        let output = command.output().map_err(|error| failed(error.to_string()))?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            return Err(failed(format!("{} ({})", stderr.trim_end(), output.status)));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
