//! Sends a file to the host.

use std::fs::OpenOptions;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use thawbox_guest_protocol::files::Message;
use thawbox_protocol::message::{self, CHUNK};

use super::info::describe;
use super::paths::open_regular;
use crate::accounts::Names;
use crate::connection::Connection;

pub fn send(connection: &mut Connection, path: &Path, names: &Names) -> io::Result<()> {
    let (file, metadata) = open_regular(path, OpenOptions::new().read(true))?;
    let mut info = describe(path, names)?;
    info.size = metadata.len();
    // A growing file has to end somewhere, and one in /proc has no size to go by.
    let mut file = file.take(if info.size == 0 { u64::MAX } else { info.size });

    let mut output = BufWriter::with_capacity(2 * CHUNK, connection);
    message::send(&mut output, &Message::Info(info))?;
    let mut piece = Vec::with_capacity(CHUNK);
    while file.by_ref().take(CHUNK as u64).read_to_end(&mut piece)? > 0 {
        message::send(&mut output, &Message::Data(piece.len() as u32))?;
        output.write_all(&piece)?;
        piece.clear();
    }
    super::finish(output)
}
