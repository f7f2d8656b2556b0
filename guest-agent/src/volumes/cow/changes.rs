//! Tells the host what the guest has changed, as [`Report`] describes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::Mode;
use thawbox_guest_protocol::agent::{Bytes, Change};
use thawbox_guest_protocol::volumes::Report;
use thawbox_protocol::{lock, message};

use super::originals::Version;
use super::server::Server;
use super::tree::Tree;
use crate::failure::Context;

/// The most parts in a path.
const MAX_DEPTH: usize = 256;

/// Returns when the host hangs up. What cannot be read is reported as [`Report::Failed`].
pub fn serve(server: &Mutex<Server>, host: &mut (impl Read + Write)) -> io::Result<()> {
    let trees = {
        let layers = &lock(server).layers;
        [layers.originals.0.0.try_clone()?, layers.upper.0.try_clone()?].map(Tree)
    };
    message::send(host, &Change::Listing)?;
    answer(&mut *host, |output| trees.iter().try_for_each(|tree| list(tree, output)))?;
    while let Ok(paths) = message::receive::<Vec<Bytes>>(host) {
        answer(&mut *host, |output| {
            paths.iter().map(|path| Path::new(OsStr::from_bytes(path))).try_for_each(|path| {
                let versions = lock(server).layers.versions(path).map_err(io::Error::from);
                let sent = versions.and_then(|pair| pair.into_iter().try_for_each(|one| send(one, output)));
                sent.cannot(format_args!("read {}", path.display()))
            })
        })?;
    }
    Ok(())
}

fn answer<W: Write>(host: W, body: impl FnOnce(&mut BufWriter<W>) -> io::Result<()>) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(message::CHUNK, host);
    let last = body(&mut output).map_or_else(|error| Report::Failed(error.to_string()), |()| Report::End);
    message::send(&mut output, &last)?;
    output.flush()
}

/// Sends the path of everything but the folders.
fn list(tree: &Tree, output: &mut impl Write) -> io::Result<()> {
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        if folder.iter().count() >= MAX_DEPTH {
            return Err(io::Error::other(format!("{} is nested {MAX_DEPTH} deep", folder.display())));
        }
        for entry in tree.list(&folder).cannot(format_args!("list {}", folder.display()))? {
            let path = folder.join(entry.name);
            if entry.kind.is_dir() {
                folders.push(path);
            } else {
                message::send(output, &Report::Path(Bytes::from(path.as_os_str().as_bytes())))?;
            }
        }
    }
    Ok(())
}

fn send(version: Version, output: &mut impl Write) -> io::Result<()> {
    let report = match version {
        Version::File(file) => return send_file(file, output),
        Version::Absent => Report::Absent,
        Version::Link(target) => Report::Link(target.into()),
        Version::Stamp(stamp) => Report::Stamp(stamp),
        Version::Unknown => Report::Unknown,
    };
    message::send(output, &report)
}

fn send_file(mut file: File, output: &mut impl Write) -> io::Result<()> {
    let changed = || io::Error::other("it changed while it was being read; try again");
    let before = file.metadata()?;
    let executable = before.mode() & Mode::XUSR.bits() != 0;
    let size = before.len();
    message::send(output, &Report::File { executable, size })?;
    let mut left = size;
    let mut chunk = Vec::new();
    while left > 0 {
        chunk.resize(left.min(message::CHUNK as u64) as usize, 0);
        if let Err(error) = file.read_exact(&mut chunk) {
            // The host reads no further message until it has had `size` bytes.
            io::copy(&mut io::repeat(0).take(left), output)?;
            return Err(if error.kind() == ErrorKind::UnexpectedEof { changed() } else { error });
        }
        output.write_all(&chunk)?;
        left -= chunk.len() as u64;
    }
    let after = file.metadata()?;
    if after.len() != size || after.modified()? != before.modified()? {
        return Err(changed());
    }
    Ok(())
}
