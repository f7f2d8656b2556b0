//! The settings that a machine is booted with, and that a snapshot has therefore decided.

use thawbox_snapshot::{BLOCK_PAGES, PAGE, Shape};

use super::{Config, Size};
use crate::Error;

const DEFAULT_SHAPE: Shape = Shape { cpus: 1, memory: 2 << 30, disk: 10 << 30 };

impl Config {
    pub(crate) fn of_shape(Shape { cpus, memory, disk }: Shape) -> Self {
        Self {
            cpus: Some(cpus.into()),
            memory: Some(Size(memory)),
            disk: Some(Size(disk)),
            ..Self::default()
        }
    }

    /// The vCPUs, and the bytes of memory and of disk, that an image is started with.
    #[doc(hidden)]
    pub fn size(&self) -> (u32, u64, u64) {
        let Shape { cpus, memory, disk } = self.shape();
        (cpus.into(), memory, disk)
    }

    /// The size to boot with.
    pub(crate) fn shape(&self) -> Shape {
        self.shape_or(DEFAULT_SHAPE)
    }

    fn shape_or(&self, default: Shape) -> Shape {
        let (page, block) = (PAGE as u64, BLOCK_PAGES * PAGE as u64);
        Shape {
            cpus: self.cpus.map_or(default.cpus, |cpus| cpus as u8),
            memory: self.memory.map_or(default.memory, |size| size.0.next_multiple_of(block)),
            disk: self.disk.map_or(default.disk, |size| size.0.next_multiple_of(page)),
        }
    }

    /// Fails if a setting asks for something that a snapshot of this `shape` and `image` has decided otherwise.
    pub(crate) fn check_against(&self, shape: Shape, image: &str) -> Result<(), Error> {
        self.limits.check(shape.cpus)?;
        let wanted = self.shape_or(shape);
        let conflicts = [
            ("cpus", wanted.cpus != shape.cpus),
            ("memory", wanted.memory != shape.memory),
            ("disk", wanted.disk != shape.disk),
            ("image", self.image.as_ref().is_some_and(|wanted| wanted != image)),
            ("cold", self.cold == Some(true)),
            ("kernel", self.kernel.is_some()),
            ("kernel_args", self.kernel_args.is_some()),
        ];
        conflicts.into_iter().find(|(_, conflicts)| *conflicts).map_or(Ok(()), |(key, _)| {
            Err(Error::Invalid(format!(
                "{key} cannot be changed when starting from a snapshot, which has its own kernel, the image \
                 {image:?}, cpus {}, memory {} and disk {}",
                shape.cpus,
                Size(shape.memory),
                Size(shape.disk),
            )))
        })
    }

    /// These settings for a start from `snapshot`, without those that it decides.
    #[doc(hidden)]
    pub fn restoring(self, snapshot: &str) -> Self {
        let unshaped = Self { cpus: None, memory: None, disk: None, image: None, ..self };
        Self { from: Some(snapshot.into()), cold: None, kernel: None, kernel_args: None, ..unshaped }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{DEFAULT_IMAGE, Limits};

    #[test]
    fn a_snapshot_accepts_settings_that_agree_with_it() {
        let shape = Shape { cpus: 2, memory: 102 << 20, disk: 1 << 30 };
        let config = Config { memory: Some(Size(101 << 20)), ..Config::default() };
        config.check_against(shape, DEFAULT_IMAGE).unwrap();
        let error = Config { cpus: Some(1), ..config }.check_against(shape, DEFAULT_IMAGE).unwrap_err();
        assert!(error.to_string().starts_with("cpus cannot be changed"), "{error}");
    }

    #[test]
    fn the_least_number_of_tasks_follows_a_snapshots_vcpus() {
        let config = Config { limits: Limits { tasks: Some(8), ..Limits::default() }, ..Config::default() };
        config.check_against(DEFAULT_SHAPE, DEFAULT_IMAGE).unwrap();
        let error = config.check_against(Shape { cpus: 4, ..DEFAULT_SHAPE }, DEFAULT_IMAGE).unwrap_err();
        assert!(error.to_string().starts_with("limits.tasks must be from 11"), "{error}");
    }
}
