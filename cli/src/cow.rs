//! `diff` and `fetch`, which bring the work on a copy-on-write volume to the host.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::Args;
use thawbox_sandbox::{DiffOptions, Error, FetchOptions, FileChange, Host, Patched, printable};

use crate::stdio::{Stdout, print_line, say};

#[derive(Args)]
pub struct Diff {
    /// A sandbox's id or name
    id: String,
    /// The volume's path in the guest, if there is more than one
    target: Option<PathBuf>,
    /// List the files and count their changed lines, instead of printing the patch
    #[arg(long)]
    stat: bool,
    /// Include the files that the repository ignores
    #[arg(long)]
    ignored: bool,
    /// Leave out this file or folder of the volume
    #[arg(long, value_name = "PATH")]
    exclude: Vec<PathBuf>,
    /// Only these files and folders of the volume
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Fetch {
    /// A sandbox's id or name
    id: String,
    /// The volume's path in the guest, if there is more than one
    target: Option<PathBuf>,
    /// The branch to make on the host [default: thawbox/ID]
    #[arg(short, long, value_name = "NAME")]
    branch: Option<String>,
    /// The branch, tag or commit to take from the guest [default: HEAD]
    #[arg(long, value_name = "REVISION")]
    revision: Option<String>,
}

pub async fn diff(
    host: &Host,
    Diff { id, target, stat, ignored, exclude, paths }: Diff,
) -> anyhow::Result<()> {
    let mut options = DiffOptions::default();
    options.target = target;
    options.paths = paths;
    options.exclude = exclude;
    options.include_ignored = ignored;
    options.applies_here = !stat && !io::stdout().is_terminal();
    let sandbox = host.open_for_reading(&id).await?;
    let patched = if stat {
        sandbox.diff_with(&options, io::sink()).await
    } else {
        sandbox.diff_with(&options, Stdout).await
    };
    let patched = match patched {
        Err(Error::System(action, cause)) => {
            return Err(anyhow::Error::new(cause).context(format!("cannot {action}")));
        }
        patched => patched?,
    };
    if stat {
        print_stat(&patched)?;
    }
    if patched.left_out > 0 {
        let count = counted(patched.left_out, "change");
        let names = patched.left_out_examples.join(", ");
        say(&format!("left out {count} to .git or to protected paths, such as {names}"));
    }
    if patched.ignored > 0 {
        let count = counted(patched.ignored, "file");
        let names = patched.ignored_examples.join(", ");
        say(&format!(
            "left out {count} that the repository ignores, such as {names}; --ignored includes them"
        ));
    }
    Ok(())
}

/// Prints the branch's name, for a script to use.
pub async fn fetch(host: &Host, Fetch { id, target, branch, revision }: Fetch) -> anyhow::Result<()> {
    let mut options = FetchOptions::default();
    options.target = target;
    options.branch = branch;
    options.revision = revision;
    let fetched = host.open(&id).await?.fetch(&options).await?;
    say(&format!("fetched {}, up to {}", counted(fetched.new_commits, "new commit"), fetched.commit));
    Ok(print_line(&fetched.branch)?)
}

fn print_stat(patched: &Patched) -> io::Result<()> {
    let mut all_added = 0;
    let mut all_removed = 0;
    for FileChange { path, is_new, is_deleted, lines, .. } in &patched.changes {
        let letter = match (is_new, is_deleted) {
            (true, _) => 'A',
            (_, true) => 'D',
            _ => 'M',
        };
        let (added, removed) = lines.unwrap_or_default();
        all_added += added;
        all_removed += removed;
        let size = if lines.is_some() { format!("+{added} -{removed}") } else { "binary".into() };
        print_line(&format!("{letter} {size:<13} {}", printable(&path.to_string_lossy())))?;
    }
    print_line(&format!("{} changed, +{all_added} -{all_removed}", counted(patched.files, "file")))
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
