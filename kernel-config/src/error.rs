//! Why there is no kernel.

use std::path::PathBuf;

use crate::PACKAGE;

/// Why there is no kernel.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read or written.
    #[error(transparent)]
    Store(#[from] thawbox_store::Error),
    /// The host lacks these Debian packages.
    #[error("the kernel's build lacks some packages: run `sudo apt-get install {}`", .0.join(" "))]
    MissingPackages(Vec<&'static str>),
    /// apt does not know Debian's source package.
    #[error(
        "apt knows no package {PACKAGE}: run `sudo apt-get update` (on Debian 12 it is in bookworm-security), \
         or give `thawbox setup --kernel-source` a tarball of Linux 6.12"
    )]
    NoPackage,
    /// The user's tarball holds something else.
    #[error("{} does not hold Linux's source in a single top folder", .0.display())]
    NotLinux(PathBuf),
    /// A fragment holds something other than options and comments.
    #[error(
        "line {number} of the kernel config fragment is neither `CONFIG_NAME=VALUE` nor a comment: {text:?}"
    )]
    BadLine {
        /// The line's number, from 1.
        number: usize,
        /// The line.
        text: String,
    },
    /// The user's fragment names options that do not exist.
    #[error("this version of Linux has no option {}", .0.join(" or "))]
    UnknownOptions(Vec<String>),
    /// Kconfig overruled these options. Each entry says what was asked for and what came of it.
    #[error(
        "the kernel's Kconfig rules overrule these options:\n  {}\n\
         Use a fragment to enable what they depend on, or to set them as the rules demand",
        .0.join("\n  ")
    )]
    Overruled(Vec<String>),
    /// A program failed.
    #[error("cannot {action}: {outcome}\n{tail}")]
    Step {
        /// What it was meant to do.
        action: &'static str,
        /// The program and how it ended.
        outcome: String,
        /// The last of its messages.
        tail: String,
    },
    /// Neither the cache nor the temporary folder has a path that Linux's makefiles can work in.
    #[error("cannot build Linux in {}: set TMPDIR to a path without spaces or punctuation", .0.display())]
    UnsafeBuildPath(PathBuf),
    /// The record of the last [`crate::setup`] is unreadable.
    #[error("{} is damaged: choose a kernel again, as with `thawbox setup --default-kernel`", .0.display())]
    DamagedChoice(PathBuf),
    /// The kernel that the user chose has to be built again, and cannot be.
    #[error("cannot rebuild the custom kernel (`thawbox setup --default-kernel` gives it up): {0}")]
    Rebuild(Box<Error>),
}
