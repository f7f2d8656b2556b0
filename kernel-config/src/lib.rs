//! The guest's kernel: Linux's `tinyconfig` plus the files in `fragments/`, built from source and cached.
//!
//! The product is an uncompressed, stripped ELF file that records neither who built it, nor where, nor when.

mod build;
mod choice;
mod config;
mod error;
mod source;
mod tools;

use std::path::PathBuf;

use thawbox_store::{Blob, Cache, Digest, Progress};

use choice::Choice;
use config::Config;
pub use error::Error;
use source::Source;
pub use tools::missing_packages;

/// The kind of a kernel's entry in the cache.
pub const CACHE_KIND: &str = "kernel";
/// The Debian package that holds the default source.
const PACKAGE: &str = "linux-source-6.12";

/// What to build a kernel from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recipe {
    /// A tarball of Linux's source. The default is Debian's `linux-source-6.12`.
    pub source: Option<PathBuf>,
    /// A file of options in the syntax of `.config`, which override thawbox's own.
    pub fragment: Option<PathBuf>,
}

/// The kernel that sandboxes use: the one that [`setup`] last chose, or else the default. It is built if it
/// is missing, or if thawbox's own options have changed. Otherwise this takes a few system calls.
pub fn current(cache: &Cache, progress: Progress) -> Result<Blob, Error> {
    let choice = Choice::load(cache)?;
    match cache.find(CACHE_KIND, &choice.key())? {
        Some(kernel) => Ok(kernel),
        None if choice == Choice::default() => find_or_build(cache, &choice, progress),
        None => find_or_build(cache, &choice, progress).map_err(|cause| Error::Rebuild(Box::new(cause))),
    }
}

/// What [`current`] would return, if that takes no build.
pub fn cached(cache: &Cache) -> Option<Blob> {
    cache.get(CACHE_KIND, &Choice::load(cache).ok()?.key())
}

/// Builds the kernel for `recipe`, unless its source and options have been built before, and makes it the
/// [`current`] one. If that fails, the earlier choice stands.
pub fn setup(cache: &Cache, recipe: &Recipe, progress: Progress) -> Result<Blob, Error> {
    let choice = Choice::of(recipe)?;
    let kernel = match (find_or_build(cache, &choice, progress), cache.get(CACHE_KIND, &choice.key())) {
        // Container images often drop apt's lists once they are built.
        (Err(Error::NoPackage), Some(kernel)) => {
            progress("apt cannot tell whether there is a newer kernel source, so the kernel stays as it is");
            kernel
        }
        // A packaged thawbox has no compiler, and must still find its way back from a kernel of the user's.
        (Err(error @ Error::MissingPackages(_)), Some(kernel)) if choice == Choice::default() => {
            progress(&format!("apt offers other source, but thawbox's own kernel stays as it is: {error}"));
            kernel
        }
        (result, _) => result?,
    };
    choice.save(cache)?;
    Ok(kernel)
}

/// Thawbox's own kernel, of the source that apt offers now, whatever [`setup`] has chosen.
pub fn newest_default(cache: &Cache, progress: Progress) -> Result<Blob, Error> {
    find_or_build(cache, &Choice::default(), progress)
}

/// Finds or builds the kernel for the current content of the source that `choice` names. Also caches it under the
/// choice's own key.
fn find_or_build(cache: &Cache, choice: &Choice, progress: Progress) -> Result<Blob, Error> {
    let extra = Config::parse(&choice.options)?;
    let source = Source::resolve(choice.tarball.as_deref())?;
    let key = Digest::of_parts(&[&build::identity().0, &source.identity().0, choice.options.as_bytes()]);
    let kernel = cache.get_or_build(CACHE_KIND, &key, progress, |work| {
        build::build(&source, &extra, work, &cache.blobs(), progress)
    })?;
    cache.set(CACHE_KIND, &choice.key(), &kernel.digest)?;
    Ok(kernel)
}
