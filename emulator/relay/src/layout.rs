//! The names on which the broker and the emulated host's init agree.

/// A folder in the emulated host, on a disk of its own that vanishes when it stops.
pub const SCRATCH_FOLDER: &str = "/dev/thawbox/scratch";
/// Where the emulated host shows the real machine's `/` read-only, with everything cached.
pub const IMMUTABLE_FOLDER: &str = "/dev/thawbox/immutable";
/// The 9p tag of what is mounted at [`IMMUTABLE_FOLDER`].
pub const IMMUTABLE_TAG: &str = "immutable";
/// The 9p tag of every device that serves the root.
pub const ROOT_TAG: &str = "root";
/// A kernel argument, and so a variable of init's, that only the confined host has.
pub const CONFINED_VARIABLE: &str = "THAWBOX_CONFINED";
/// Another such variable. If it is there, monitors start with its `UID:GID`, and not as root.
pub const MONITOR_USER_VARIABLE: &str = "THAWBOX_MONITOR_USER";
/// The folder of the confined host's 9p devices that stands for the real machine's `/`.
pub const CONFINED_ROOT: &str = "misc/files";
/// The initramfs holds kernel modules under this name followed by 0, 1 and so on, in the order of loading.
pub const MODULE_PREFIX: &str = "module";
