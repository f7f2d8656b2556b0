//! Requests to the host's gateway.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use rustix::io::Errno;
use thawbox_guest_protocol::s3::{Op, PORT, Reply, Request};
use thawbox_protocol::{lock, message};

use crate::fuse::Result;
use crate::sys::vsock;

const CHUNK_BYTES: u64 = 256 << 10;

pub struct Client {
    mount: String,
    idle: Mutex<Vec<BufReader<File>>>,
}

impl Client {
    pub fn new(mount: String) -> Self {
        Self { mount, idle: Mutex::default() }
    }

    pub fn ask(&self, path: &str, op: Op) -> Result<Reply> {
        self.exchange(path, op, None, &mut [])
    }

    /// Fills `buffer`, which must not be empty.
    pub fn read(&self, path: &str, version: String, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.exchange(path, Op::Read { version, offset, length: buffer.len() as u32 }, None, buffer).map(drop)
    }

    /// Sends an [`Op::Write`] with the start of `content`, and returns the new version.
    pub fn write(&self, path: &str, op: Op, content: &File) -> Result<String> {
        match self.exchange(path, op, Some(content), &mut [])? {
            Reply::Stored(version) => Ok(version),
            _ => Err(Errno::IO),
        }
    }

    fn exchange(&self, path: &str, op: Op, content: Option<&File>, buffer: &mut [u8]) -> Result<Reply> {
        let request = Request { mount: self.mount.clone(), path: path.into(), op };
        // A restored guest finds its old connections broken.
        let mut connection = lock(&self.idle).pop();
        let old = connection.as_mut().and_then(|old| round_trip(old, &request, content, buffer).ok());
        let reply = match old {
            Some(reply) => reply,
            None => {
                let new = BufReader::new(vsock::connect_to_host(PORT).or(Err(Errno::IO))?.into());
                round_trip(connection.insert(new), &request, content, buffer).or(Err(Errno::IO))?
            }
        };
        lock(&self.idle).extend(connection);
        let Reply::Failed { errno, reason } = reply else { return Ok(reply) };
        if let Some(reason) = reason {
            eprintln!("thawbox-agent: S3: {path:?}: {reason}");
        }
        Err(Errno::from_raw_os_error(errno))
    }
}

fn round_trip(
    connection: &mut BufReader<File>,
    request: &Request,
    content: Option<&File>,
    buffer: &mut [u8],
) -> io::Result<Reply> {
    let mut output = message::encode(request)?;
    if let (Op::Write { size, .. }, Some(content)) = (&request.op, content) {
        for offset in (0..*size).step_by(CHUNK_BYTES as usize) {
            let start = output.len();
            output.resize(start + CHUNK_BYTES.min(size - offset) as usize, 0);
            content.read_exact_at(&mut output[start..], offset)?;
            connection.get_mut().write_all(&output)?;
            output.clear();
        }
    }
    connection.get_mut().write_all(&output)?;
    let reply = message::receive(connection)?;
    if matches!(reply, Reply::Done) {
        connection.read_exact(buffer)?;
    }
    Ok(reply)
}
