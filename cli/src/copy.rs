//! `cp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::bail;
use thawbox_api::Cause;
use thawbox_sandbox::{Copied, Error, Host, Sandbox};
use thawbox_supervisor::Node;

use crate::signals::Signals;
use crate::stdio::say;

/// Returns the exit status.
pub async fn copy(
    host: &Host,
    source: &OsStr,
    destination: &OsStr,
    user: Option<&str>,
) -> anyhow::Result<u8> {
    let mut signals = Signals::catch()?;
    let outcome = match (place(source), place(destination)) {
        ((None, source), (Some(id), destination)) => {
            let upload = async |sandbox: &Sandbox| sandbox.upload(source, destination, user).await;
            match signals.interrupt(async { upload(&host.open(id).await?).await }).await {
                Ok(Err(Error::Paused(id))) => {
                    while_resumed(host, &id, async |sandbox| signals.interrupt(upload(sandbox)).await).await?
                }
                outcome => outcome,
            }
        }
        ((Some(id), source), (None, destination)) => {
            let download =
                async { host.open_for_reading(id).await?.download(source, destination, user).await };
            signals.interrupt(download).await
        }
        ((None, _), (None, _)) => bail!("one of the two paths must be in a sandbox: write it as ID:PATH"),
        _ => bail!(
            "only one of the two paths can be in a sandbox; put ./ before a local path that has a colon"
        ),
    };
    outcome.map_or_else(Ok, |copied| {
        report_skipped(&copied?);
        Ok(0)
    })
}

/// Resumes a paused sandbox for `work`, and then pauses it as it was paused before.
async fn while_resumed<T>(host: &Host, id: &str, work: impl AsyncFnOnce(&Sandbox) -> T) -> anyhow::Result<T> {
    let node: &Node = host.as_ref();
    let Some(record) = node.sandboxes().dir(id).paused_record()? else {
        bail!("sandbox {id} has just been resumed or removed: try again");
    };
    // After any other pause something is still to happen, such as a removal, which a new pause would forget.
    let is_plain = record.meta.pause.is_none_or(|pause| {
        matches!(pause.cause, Cause::Requested | Cause::Expired) && !pause.replaces_removal
    });
    if !is_plain || record.meta.remove_after.is_some() {
        bail!("sandbox {id} cannot be paused again as it is paused now, so run `thawbox resume {id}` first");
    }
    say(&format!("sandbox {id} is resumed for the copy, and then paused again"));
    let sandbox = host.resume(id).await?;
    let outcome = work(&sandbox).await;
    if record.manifest.is_disk_only() {
        sandbox.pause_disk().await?
    } else {
        sandbox.pause().await?
    }
    Ok(outcome)
}

fn report_skipped(copied: &Copied) {
    if copied.skipped_count > 0 {
        let more = if copied.skipped_count > copied.skipped.len() as u64 { ", ..." } else { "" };
        let count = copied.skipped_count;
        let names = copied.skipped.join(", ");
        say(&format!("left out {count} sockets, devices or FIFOs: {names}{more}"));
    }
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
