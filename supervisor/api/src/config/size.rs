//! The settings that a machine is booted with, and that a snapshot has therefore decided.

use thawbox_snapshot::{BLOCK_PAGES, PAGE, VmSize};

use super::{Config, Size};
use crate::Error;

const DEFAULT_SIZE: VmSize = VmSize { cpus: 1, memory: 2 << 30, disk: 10 << 30 };

impl Config {
    fn size_or(&self, default: VmSize) -> VmSize {
        let page = PAGE as u64;
        let block = BLOCK_PAGES * page;
        VmSize {
            cpus: self.cpus.map_or(default.cpus, |cpus| cpus as u8),
            memory: self.memory.map_or(default.memory, |size| size.0.next_multiple_of(block)),
            disk: self.disk.map_or(default.disk, |size| size.0.next_multiple_of(page)),
        }
    }

    /// Fails if a setting asks for something that a snapshot of this `size` and `image` has decided otherwise.
    pub(crate) fn check_against(&self, size: VmSize, image: &str) -> Result<(), Error> {
        self.limits.check(size.cpus)?;
        let wanted = self.size_or(size);
        let conflicts = [
            ("cpus", wanted.cpus != size.cpus),
            ("memory", wanted.memory != size.memory),
            ("disk", wanted.disk != size.disk),
            ("image", self.image.as_ref().is_some_and(|wanted| wanted != image)),
            ("cold", self.cold == Some(true)),
            ("kernel", self.kernel.is_some()),
            ("kernel_args", self.kernel_args.is_some()),
        ];
        let Some((key, _)) = conflicts.into_iter().find(|(_, conflicts)| *conflicts) else { return Ok(()) };
        Err(Error::Invalid(format!(
            "{key} cannot be changed when starting from a snapshot, which has its own kernel, the image \
                 {image:?}, cpus {}, memory {} and disk {}",
            size.cpus,
            Size(size.memory),
            Size(size.disk),
        )))
    }
}

/// These settings for a start from `snapshot`, without those that it decides.
pub fn for_snapshot(config: Config, snapshot: &str) -> Config {
    let unsized_config = Config { cpus: None, memory: None, disk: None, image: None, ..config };
    Config { from: Some(snapshot.into()), cold: None, kernel: None, kernel_args: None, ..unsized_config }
}

/// The size that an image is started with.
pub fn vm_size(config: &Config) -> VmSize {
    config.size_or(DEFAULT_SIZE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{DEFAULT_IMAGE, Limits};

    #[test]
    fn a_snapshot_accepts_settings_that_agree_with_it() {
        let size = VmSize { cpus: 2, memory: 102 << 20, disk: 1 << 30 };
        let config = Config { memory: Some(Size(101 << 20)), ..Config::default() };
        config.check_against(size, DEFAULT_IMAGE).unwrap();
        let error = Config { cpus: Some(1), ..config }.check_against(size, DEFAULT_IMAGE).unwrap_err();
        assert!(error.to_string().starts_with("cpus cannot be changed"), "{error}");
    }

    #[test]
    fn the_least_number_of_tasks_follows_a_snapshots_vcpus() {
        let config = Config { limits: Limits { tasks: Some(8), ..Limits::default() }, ..Config::default() };
        config.check_against(DEFAULT_SIZE, DEFAULT_IMAGE).unwrap();
        let error = config.check_against(VmSize { cpus: 4, ..DEFAULT_SIZE }, DEFAULT_IMAGE).unwrap_err();
        assert!(error.to_string().starts_with("limits.tasks must be from 11"), "{error}");
    }
}
