//! Whether settings are valid.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Config, OrNone, Size, Time, Volume, file};
use crate::{Error, MemoryBackend};

const CPUS: RangeInclusive<u32> = 1..=32;
const MEMORY: RangeInclusive<u64> = 64 << 20..=64 << 30;
const MAX_NAME: usize = 64;

impl Config {
    /// A copy that is known to be valid, and means the same in any working folder.
    pub(crate) fn checked(&self) -> Result<Self, Error> {
        self.tenant.as_deref().map_or(Ok(()), |tenant| check_name("tenant", tenant))?;
        self.env.iter().try_for_each(|(name, value)| check_variable(name, value))?;
        self.name.as_deref().map_or(Ok(()), |name| check_name("sandbox", name))?;
        if self.name.as_deref().is_some_and(crate::state::is_id) {
            return Err(Error::Invalid(
                "a sandbox's name must not look like an id: 12 hexadecimal digits".into(),
            ));
        }
        if let Some(cpus) = self.cpus.filter(|cpus| !CPUS.contains(cpus)) {
            return Err(Error::Invalid(format!(
                "cpus must be from {} to {}, not {cpus}",
                CPUS.start(),
                CPUS.end()
            )));
        }
        check_size("memory", self.memory, MEMORY)?;
        check_size("disk", self.disk, thawbox_rootfs::DISK_BYTES)?;
        if self.lease == Some(OrNone(Some(Time(Duration::ZERO)))) {
            return Err(Error::Invalid("a lease of 0 would end at once; for no limit, use `none`".into()));
        }
        if self.cold == Some(true) && self.memory_backend.is_some() {
            return Err(Error::Invalid("a cold start restores nothing, so it has no memory backend".into()));
        }
        if self.share_pages == Some(false) && self.memory_backend == Some(MemoryBackend::File) {
            return Err(Error::Invalid(
                "the file backend always shares pages; share_pages: false needs uffd".into(),
            ));
        }
        self.limits.check(self.shape().cpus)?;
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
    size.filter(|size| !range.contains(&size.0)).map_or(Ok(()), |size| {
        let (least, most) = (Size(*range.start()), Size(*range.end()));
        Err(Error::Invalid(format!("{key} must be from {least} to {most}, not {size}")))
    })
}

fn check_variable(name: &str, value: &str) -> Result<(), Error> {
    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
        let problem = "it needs a name without `=`, and can hold no NUL";
        return Err(Error::Invalid(format!("the variable {name:?} cannot be set: {problem}")));
    }
    Ok(())
}

/// Names become file names, and appear in listings.
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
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
}
