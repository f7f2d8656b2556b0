//! `cp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::bail;
use thawbox_sandbox::{Error, Host};

use crate::stdio::say;

pub async fn copy(
    host: &Host,
    source: &OsStr,
    destination: &OsStr,
    user: Option<&str>,
) -> anyhow::Result<()> {
    let copied = match (place(source), place(destination)) {
        ((None, source), (Some(id), destination)) => match host.open(id).await {
            Err(Error::Paused(id)) => {
                say(&format!("sandbox {id} is resumed for the copy, and then paused again"));
                let sandbox = host.resume(&id).await?;
                let copied = sandbox.upload(source, destination, user).await;
                sandbox.pause().await.and(copied)?
            }
            sandbox => sandbox?.upload(source, destination, user).await?,
        },
        ((Some(id), source), (None, destination)) => {
            host.open_for_reading(id).await?.download(source, destination, user).await?
        }
        ((None, _), (None, _)) => bail!("one of the two paths must be in a sandbox: write it as ID:PATH"),
        _ => bail!(
            "only one of the two paths can be in a sandbox; put ./ before a local path that has a colon"
        ),
    };
    if copied.skipped_count > 0 {
        let more = if copied.skipped_count > copied.skipped.len() as u64 { ", ..." } else { "" };
        let count = copied.skipped_count;
        let names = copied.skipped.join(", ");
        say(&format!("left out {count} sockets, devices or FIFOs: {names}{more}"));
    }
    Ok(())
}

/// The sandbox that an argument names, if any, and its path. A colon after a slash is part of a local path.
fn place(argument: &OsStr) -> (Option<&str>, &Path) {
    let bytes = argument.as_bytes();
    let colon = bytes.iter().position(|byte| b":/".contains(byte)).filter(|at| *at > 0 && bytes[*at] == b':');
    match colon.and_then(|at| Some((str::from_utf8(&bytes[..at]).ok()?, &bytes[at + 1..]))) {
        Some((id, b"")) => (Some(id), Path::new(".")),
        Some((id, path)) => (Some(id), Path::new(OsStr::from_bytes(path))),
        None => (None, Path::new(argument)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_colon_before_any_slash_names_a_sandbox() {
        for (argument, id, path) in [
            ("web:/a:b", Some("web"), "/a:b"),
            ("web:", Some("web"), "."),
            ("./a:b", None, "./a:b"),
            (":a", None, ":a"),
            ("a", None, "a"),
        ] {
            assert_eq!(place(argument.as_ref()), (id, Path::new(path)));
        }
    }
}
