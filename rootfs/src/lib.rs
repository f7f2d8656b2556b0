//! The file systems that a sandbox starts from: read-only erofs images, and the empty disk laid over them.

mod archive;
mod budget;
mod debian;
mod disk;
mod erofs;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod import;
mod oci;
mod pax;
mod programs;
mod registry;
mod tree;

use std::io;
use std::path::PathBuf;

pub use archive::image_from_tar;
pub use budget::Limit;
pub use debian::{
    CODE_INTERPRETER, DOCKER, GRAPHICAL, Variant, cached_default_image, cached_images, default_image,
};
pub use disk::{DISK_BYTES, format_disk};
pub use import::{ImageConfig, ImportError, Imported, StartCommand, decompress, import, pull};
pub use oci::{is_reference, registry_of};
pub use programs::missing_for_image;
pub use registry::{IsCancelled, Login, MIRRORS_VARIABLE, RegistryError};
use thawbox_protocol::text::printable;

/// Why an image or a disk could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read or written.
    #[error(transparent)]
    Store(#[from] thawbox_store::Error),
    /// The host lacks these Debian packages.
    #[error("programs are missing: run `sudo apt-get install {}`", .0.join(" "))]
    MissingPackages(Vec<&'static str>),
    /// An ordinary user cannot act as the several users who own a Debian system's files.
    #[error(
        "cannot build the default image in a user namespace: {answer}\n\
         If /etc/subuid and /etc/subgid have no line for you, add a range that neither holds yet:\n    \
         sudo usermod --add-subuids {range} --add-subgids {range} \"$(id -un)\"\n\
         If they have, the kernel or a container forbids user namespaces: allow them, or run as root."
    )]
    NoUserNamespace {
        /// What `unshare` said.
        answer: String,
        /// Subordinate ids that nobody has yet, as `FIRST-LAST`.
        range: String,
    },
    /// A program ended in failure.
    #[error("cannot {action}: {program} failed:\n{output}")]
    Program {
        /// What it was run for.
        action: &'static str,
        /// Its name.
        program: &'static str,
        /// The end of its output.
        output: String,
    },
    /// The size is outside [`DISK_BYTES`].
    #[error("a disk must have from 16 MiB to 1 TiB, not {0} bytes")]
    DiskSize(u64),
    /// Formatting would destroy something.
    #[error("cannot format {}: it exists and is not an empty file", .0.display())]
    DiskExists(PathBuf),
    /// The stream is not a whole tar archive.
    #[error("cannot read the tar archive: {}", printable(&.0.to_string()))]
    Archive(io::Error),
    /// One member of an archive cannot go into an image.
    #[error("cannot put \"{}\" into the image: {problem}", printable(path))]
    Member {
        /// Its path in the archive.
        path: String,
        /// What is wrong with it.
        problem: Problem,
    },
    /// erofs has no address for so much data.
    #[error("the image would be larger than 16 TiB")]
    TooLarge,
    /// The source unpacks to more than an image may hold.
    #[error(transparent)]
    Limit(#[from] Limit),
    /// The source is not an image that can be used.
    #[error(transparent)]
    Import(#[from] ImportError),
    /// A registry did not hand the image over.
    #[error(transparent)]
    Registry(#[from] RegistryError),
}

/// What is wrong with one member of an archive.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Problem {
    #[error("its path climbs out of the root")]
    Climbs,
    #[error("a name in its path is longer than 255 bytes or holds a zero byte")]
    BadName,
    #[error("its path leads through something that is not a folder")]
    NotInFolder,
    #[error("its path leads through too many symbolic links")]
    LinkLoop,
    #[error("the root must be a folder")]
    RootNotFolder,
    #[error("it is a hard link to a folder, or to something that no earlier member made")]
    BadHardLink,
    #[error("a symbolic link's target must have from 1 to 4095 bytes, none of them zero")]
    BadSymlink,
    #[error("its extended attributes are larger than erofs allows")]
    XattrsTooLarge,
    #[error("its {0} is malformed or out of range")]
    BadField(&'static str),
    #[error("tar members of type {0:?} are not supported")]
    UnknownType(char),
    #[error("sparse files in pax archives are not supported; make the archive without --sparse")]
    PaxSparse,
    #[error("its ACL is only in tar's text form, which is not supported; make the archive with --xattrs")]
    TextAcl,
    #[error("the archive ends in the middle of it")]
    CutShort,
}
