//! Fills a package's `share` folder with what only Rust can make. `scripts/package` runs it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Context;
use clap_complete::Shell;
use thawbox_emulator::Emulator;
use thawbox_store::{Cache, IoContext, cache_folder};

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "thawbox"),
    (Shell::Fish, "fish/vendor_completions.d", "thawbox.fish"),
    (Shell::Zsh, "zsh/vendor-completions", "_thawbox"),
];

fn main() -> anyhow::Result<()> {
    let share = PathBuf::from(env::args_os().nth(1).context("usage: thawbox-export FOLDER")?);
    for (shell, folder, name) in COMPLETIONS {
        let path = created(&share, folder)?.join(name);
        fs::write(&path, thawbox::completions(shell)).io_context("write", &path)?;
    }
    let manual = created(&share, "man/man1")?;
    clap_mangen::generate_to(thawbox::command_line(), &manual).io_context("write to", &manual)?;
    export_seed(&Cache::new(created(&share, "thawbox/seed")?))
}

fn created(share: &Path, name: &str) -> anyhow::Result<PathBuf> {
    let folder = share.join(name);
    fs::create_dir_all(&folder).io_context("create", &folder)?;
    Ok(folder)
}

/// Copies the kernels and the default image from this user's cache, where they are built first if need be.
fn export_seed(seed: &Cache) -> anyhow::Result<()> {
    let cache = Cache::new(cache_folder()?);
    let progress = |line: &str| eprintln!("thawbox: {line}");
    let products = [
        thawbox_kernel::newest_default(&cache, &progress)?,
        thawbox_rootfs::default_image(&cache, &progress)?,
        Emulator::new(cache.clone(), Vec::new()).prepare(&progress)?,
    ];
    Ok(products.iter().try_for_each(|product| seed.import(&cache, &product.digest))?)
}
