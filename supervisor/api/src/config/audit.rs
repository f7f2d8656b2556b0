//! The settings of a sandbox's audit log.

use serde::{Deserialize, Serialize};

use super::{OrNone, Size, Time, check_size};
use crate::Error;

/// The audit log's settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Audit {
    /// How long the log is kept after the sandbox is gone. With `none` it is never removed.
    pub retention: Option<OrNone<Time>>,
    /// The size from which the sandbox takes no new work.
    pub max_size: Option<Size>,
    /// How much of the beginning of a command's stdout is recorded, and of its stderr.
    pub output: Option<Size>,
}

impl Audit {
    pub(super) fn or(self, fallback: Self) -> Self {
        Self {
            retention: self.retention.or(fallback.retention),
            max_size: self.max_size.or(fallback.max_size),
            output: self.output.or(fallback.output),
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        check_size("audit.max_size", self.max_size, 16 << 10..=1 << 40)?;
        check_size("audit.output", self.output, 0..=64 << 10)
    }
}
