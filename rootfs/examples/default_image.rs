//! Builds the default image if need be, and prints its path.

use std::process::ExitCode;

use thawbox_rootfs::{Error, default_image};
use thawbox_store::{Cache, cache_folder};

fn main() -> ExitCode {
    let cache = cache_folder().map(Cache::new).map_err(Error::from);
    match cache.and_then(|cache| default_image(&cache, &|step| eprintln!("{step}"))) {
        Ok(image) => println!("{}", image.path.display()),
        Err(error) => {
            eprintln!("{error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
