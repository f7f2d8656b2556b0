//! Whether settings are valid.

use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use thawbox_snapshot::VmSize;

use super::{Config, MemoryBackend, OrNone, Size, Time, Volume, file, vm_size};
use crate::Error;
use crate::exec_limits::{check_path, check_shared_variables};

const MAX_NAME: usize = 64;
const MAX_METADATA: usize = 64 << 10;

impl Config {
    /// A copy that is known to be valid, and means the same in any working folder.
    pub(crate) fn checked(&self) -> Result<Self, Error> {
        if let Some(tenant) = &self.tenant {
            check_name("tenant", tenant)?;
        }
        check_shared_variables(&self.env)?;
        if self.metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA {
            return Err(Error::Invalid(format!("metadata can have at most {}", Size(MAX_METADATA as u64))));
        }
        if let Some(key) = self.metadata.keys().find(|key| key.is_empty() || key.contains('=')) {
            return Err(Error::Invalid(format!(
                "{key:?} cannot be a key of metadata: it is empty, or has a `=`"
            )));
        }
        if let Some(name) = &self.name {
            check_name("sandbox", name)?;
        }
        if self.name.as_deref().is_some_and(crate::id::is_id) {
            return Err(Error::Invalid(
                "a sandbox's name must not look like an id: 12 hexadecimal digits".into(),
            ));
        }
        if let Some(cpus) = self.cpus.filter(|cpus| !VmSize::CPUS.contains(cpus)) {
            return Err(Error::Invalid(format!(
                "cpus must be from {} to {}, not {cpus}",
                VmSize::CPUS.start(),
                VmSize::CPUS.end()
            )));
        }
        check_size("memory", self.memory, VmSize::MEMORY)?;
        check_size("disk", self.disk, thawbox_rootfs::DISK_BYTES)?;
        if self.lease == Some(OrNone(Some(Time(Duration::ZERO)))) {
            return Err(Error::Invalid("a lease of 0 would end at once; for no limit, use `none`".into()));
        }
        if self.boot_timeout == Some(Time(Duration::ZERO)) {
            return Err(Error::Invalid("no boot can finish within a boot_timeout of 0".into()));
        }
        if self.kernel_args.as_deref().is_some_and(|arguments| arguments.contains('\0')) {
            return Err(Error::Invalid("kernel_args can hold no NUL".into()));
        }
        if let Some(port) = self.network.ports.iter().find(|port| port.guest == 0) {
            return Err(Error::Invalid(format!("cannot forward {port}: a guest has no port 0")));
        }
        let targets = self.volumes.iter().map(|volume| &volume.target);
        for target in targets.chain(self.s3.mounts.iter().map(|mount| &mount.target)) {
            check_path("the target", target.as_os_str().as_bytes())?;
        }
        if self.cold == Some(true) && self.memory_backend.is_some() {
            return Err(Error::Invalid("a cold start restores nothing, so it has no memory backend".into()));
        }
        if self.share_pages == Some(false) && self.memory_backend == Some(MemoryBackend::File) {
            return Err(Error::Invalid(
                "the file backend always shares pages; share_pages: false needs uffd".into(),
            ));
        }
        self.limits.check(vm_size(self).cpus)?;
        self.audit.check()?;
        self.alerts.check()?;
        let kernel = self.kernel.as_deref().map(file::locate).transpose()?;
        let volumes = Volume::check_all(&self.volumes)?;
        Ok(Self {
            kernel,
            network: self.network.checked(&self.secrets)?,
            s3: self.s3.checked(&volumes)?,
            volumes,
            console: self.console.as_deref().map(file::locate).transpose()?,
            ..self.clone()
        })
    }
}

pub(super) fn check_size(key: &str, size: Option<Size>, range: RangeInclusive<u64>) -> Result<(), Error> {
    let Some(size) = size.filter(|size| !range.contains(&size.0)) else { return Ok(()) };
    Err(Error::Invalid(format!(
        "{key} must be from {} to {}, not {size}",
        Size(*range.start()),
        Size(*range.end())
    )))
}

/// Fails if no settings could ask for a VM of this size.
pub fn check_vm_size(VmSize { cpus, memory, disk }: VmSize) -> Result<(), Error> {
    let config = Config {
        cpus: Some(cpus.into()),
        memory: Some(Size(memory)),
        disk: Some(Size(disk)),
        ..Config::default()
    };
    config.checked().map(drop)
}

/// Fails unless `name` can name a `what`. Names become file names, and appear in listings.
pub fn check_name(what: &str, name: &str) -> Result<(), Error> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    if is_plain && name.starts_with(char::is_alphanumeric) && name.len() <= MAX_NAME {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{name:?} cannot name a {what}: use up to {MAX_NAME} ASCII letters, digits, '_', '.' and '-', \
         with a letter or digit first"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_be_a_path_a_flag_or_an_id() {
        let named = |name: &str| Config { name: Some(name.into()), ..Config::default() }.checked();
        named("Build_7.x-1").unwrap();
        for name in ["", "..", "a/b", "-rf", "a:b", "é", "a\n", "0123456789ab", &"x".repeat(65)] {
            assert!(named(name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn a_value_that_cannot_work_is_refused_by_its_name() {
        for (json, cause) in [
            (r#"{"boot_timeout": 0}"#, "boot_timeout"),
            (r#"{"kernel_args": "a\u0000"}"#, "kernel_args"),
            (r#"{"volumes": [{"source": "/tmp", "target": "/a\u0000"}]}"#, r#"the target "/a\0""#),
        ] {
            let message = serde_json::from_str::<Config>(json).unwrap().checked().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
