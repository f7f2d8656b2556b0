//! What a Dockerfile's `COPY` does. The host packs files of a build's context, a guest packs those of an earlier
//! stage, and a guest unpacks either.
//!
//! The stream is a tar archive, whose names start from the destination. If its first member is not a folder, that
//! is the only one, and the destination may be its new name.

mod find;
mod mode;
mod pack;
#[cfg(test)]
mod tests;
mod unpack;

use std::io;
use std::path::Path;

pub use find::{Choice, Chooser, Match, find, wildcard};
pub use mode::Mode;
pub use pack::PackOptions;
pub use unpack::{Destination, Owner, create_folders};

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// For `map_err`: names the action and the file.
fn cannot<'a>(action: &'a str, path: &'a Path) -> impl Fn(io::Error) -> io::Error + 'a {
    move |cause| io::Error::new(cause.kind(), format!("cannot {action} {path:?}: {cause}"))
}
