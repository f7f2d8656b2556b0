//! Receives the paths that a guest has changed, and asks for the files that the patch needs.

use std::collections::BTreeSet;
use std::io::{BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use thawbox_guest_protocol::agent::Bytes;
use thawbox_guest_protocol::volumes::Report;
use thawbox_protocol::message;
use thawbox_protocol::text::printable;

use crate::blob::Mode;
use crate::compare::{Edit, Edits, Original};
use crate::spool::{Budget, MAX_CHANGES, Spool, check_path};
use crate::{Error, PatchContext, ignore};

/// These count ignored files too, so they are above the limits of a patch.
const MAX_LISTED: u64 = 2_000_000;
const MAX_LISTED_BYTES: u64 = 256 << 20;
/// So many of the longest paths still fit in a message.
const PATHS_PER_REQUEST: usize = 1000;

pub fn receive(guest: &mut BufReader<impl Read + Write>, context: &mut PatchContext) -> Result<Edits, Error> {
    let mut paths = read_paths(guest)?;
    paths.retain(|path| {
        let is_allowed = context.policy.allows(path, Mode::Plain);
        if !is_allowed && context.filter.includes(path) {
            context.summary.leave_out(path);
        }
        is_allowed
    });
    let mut edits = Edits::new();
    if context.ignoring_repository().is_some() {
        request(
            guest,
            paths.iter().filter(|path| ignore::is_rule_file(path)),
            &mut context.spool,
            &mut edits,
        )?;
    }
    let wanted = context.select(paths, &edits)?;
    Budget::new(MAX_CHANGES, "files").spend(wanted.len() as u64)?;
    edits.retain(|path, _| wanted.contains(path));
    let missing = Vec::from_iter(wanted.iter().filter(|path| !edits.contains_key(*path)));
    request(guest, missing.into_iter(), &mut context.spool, &mut edits)?;
    Ok(edits)
}

fn read_paths(guest: &mut impl Read) -> Result<BTreeSet<PathBuf>, Error> {
    let mut paths = BTreeSet::new();
    let mut count = Budget::new(MAX_LISTED, "files, ignored ones included");
    let mut bytes = Budget::new(MAX_LISTED_BYTES, "bytes of paths");
    loop {
        match next(guest)? {
            Report::Path(path) => {
                count.spend(1)?;
                bytes.spend(path.len() as u64)?;
                paths.insert(check_path(&path)?.to_owned());
            }
            Report::End => return Ok(paths),
            _ => return Err(Error::Order),
        }
    }
}

fn request<'a>(
    guest: &mut BufReader<impl Read + Write>,
    paths: impl Iterator<Item = &'a PathBuf>,
    spool: &mut Spool,
    edits: &mut Edits,
) -> Result<(), Error> {
    for batch in Vec::from_iter(paths).chunks(PATHS_PER_REQUEST) {
        let names = Vec::from_iter(batch.iter().map(|path| Bytes::from(path.as_os_str().as_bytes())));
        message::send(guest.get_mut(), &names).map_err(Error::Stream)?;
        for path in batch {
            let original = read_version(guest, path, spool)?;
            let current = match read_version(guest, path, spool)? {
                Original::Absent => None,
                Original::Kept(blob) => Some(blob),
                _ => return Err(Error::Order),
            };
            edits.insert(path.to_path_buf(), Edit { original, current });
        }
        if next(guest)? != Report::End {
            return Err(Error::Order);
        }
    }
    Ok(())
}

fn read_version(guest: &mut impl Read, path: &Path, spool: &mut Spool) -> Result<Original, Error> {
    Ok(match next(guest)? {
        Report::Absent => Original::Absent,
        Report::File { executable, size } => Original::Kept(spool.receive_file(guest, executable, size)?),
        Report::Link(target) => Original::Kept(spool.receive_link(path, &target)?),
        Report::Stamp(stamp) => Original::Stamp(stamp),
        Report::Unknown => Original::Unknown,
        _ => return Err(Error::Order),
    })
}

fn next(guest: &mut impl Read) -> Result<Report, Error> {
    match message::receive(guest).map_err(Error::Stream)? {
        Report::Failed(reason) => Err(Error::Guest(printable(&reason))),
        report => Ok(report),
    }
}
