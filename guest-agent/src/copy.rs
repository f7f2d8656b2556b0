//! Uploads and downloads, with the permissions of a user.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use thawbox_guest_protocol::agent::{FailureKind, Reply};

use crate::accounts::User;
use crate::connection::Connection;
use crate::failure::{RequestError, invalid};

/// Receives a tree, and puts it at `path`.
pub fn upload(connection: &mut Connection, path: &[u8], user: &User) -> Result<(), RequestError> {
    let destination = locate(path, user)?;
    let received = user.run_as(false, || {
        connection.send(&Reply::Done)?;
        Ok(thawbox_transfer::receive(connection, &destination))
    })?;
    received.map(drop).map_err(|error| {
        let kind = if error.is_disk_full() { FailureKind::DiskFull } else { FailureKind::Other };
        RequestError::new(kind, error.to_string())
    })
}

/// Sends the tree at `path`.
pub fn download(connection: &mut Connection, path: &[u8], user: &User) -> io::Result<()> {
    let source = locate(path, user)?;
    user.run_as(false, || {
        connection.send(&Reply::Done)?;
        // From here on, the transfer's own format carries errors to the host.
        let _ = thawbox_transfer::send(&source, connection);
        Ok(())
    })
}

fn locate(path: &[u8], user: &User) -> io::Result<PathBuf> {
    if path.contains(&0) {
        return Err(invalid("the path contains a NUL byte"));
    }
    Ok(OsString::from_vec(user.locate(path)).into())
}
