//! Mounts S3 prefixes. Their file server is a child that runs this same program.

mod handover;
pub mod server;

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::mount::{self, MoveMountFlags, UnmountFlags};
use server::Orders;
use thawbox_protocol::agent::Prefix;
use thawbox_protocol::{lock, message};

use crate::accounts::Credentials;
use crate::failure::Context;
use crate::helpers;
use crate::mounts::{create_mount_point, new_file_system, set_writable};

pub struct Prefixes {
    /// The root of the writable disk, where files are kept while they are being written.
    disk: OwnedFd,
    mounted: Mutex<Vec<Mounted>>,
    /// The socket on which the server takes new mounts, once it has been started.
    server: Mutex<Option<UnixStream>>,
}

struct Mounted {
    prefix: Prefix,
    /// Leads to the thread that serves it.
    control: Arc<Mutex<UnixStream>>,
}

impl Prefixes {
    pub fn new(disk: OwnedFd) -> Self {
        Self { disk, mounted: Mutex::default(), server: Mutex::default() }
    }

    /// Starts the server ahead of time, so that no clone of a template has to.
    pub fn prepare(&self) -> io::Result<()> {
        let mut server = lock(&self.server);
        if server.is_none() {
            *server = Some(self.start_server()?);
        }
        Ok(())
    }

    /// Removes the mounts that are not `wanted`. Each is served until the last file on it is closed.
    pub fn retain(&self, wanted: &[Prefix]) {
        let goes = |old: &mut Mounted| wanted.iter().all(|new| new.name != old.prefix.name);
        for old in lock(&self.mounted).extract_if(.., goes) {
            // Root may have done it already.
            let _ = mount::unmount(target(&old.prefix), UnmountFlags::DETACH);
        }
    }

    /// Adds the mounts that are missing, without waiting for the server or for the store.
    pub fn apply(&self, wanted: &[Prefix], owner: impl Fn() -> io::Result<Credentials>) -> io::Result<()> {
        let mut mounted = lock(&self.mounted);
        for new in wanted {
            match mounted.iter_mut().find(|old| old.prefix.name == new.name) {
                Some(old) if old.prefix == *new => {}
                Some(old) => {
                    set_writable(target(new), new.writable);
                    old.prefix = new.clone();
                }
                None => {
                    let control = self.attach(new, &owner()?);
                    let control = control.cannot(format_args!("mount S3 on {}", target(new).display()))?;
                    mounted.push(Mounted { prefix: new.clone(), control: Arc::new(Mutex::new(control)) });
                }
            }
        }
        Ok(())
    }

    /// Has the open files of each mount uploaded. One failure does not keep the others from trying.
    pub fn flush(&self) -> io::Result<()> {
        let writable = |mounted: &Mounted| {
            mounted.prefix.writable.then(|| (target(&mounted.prefix).to_owned(), mounted.control.clone()))
        };
        let servers: Vec<_> = lock(&self.mounted).iter().filter_map(writable).collect();
        let flush = |(target, control): &(std::path::PathBuf, Arc<Mutex<UnixStream>>)| {
            let control = &mut *lock(control);
            // A mount that root has removed has nothing left to upload.
            let failed: Option<(String, i32)> =
                control.write_all(&[0]).and_then(|()| message::receive(control)).unwrap_or_default();
            failed.map_or(Ok(()), |(path, errno)| {
                Err(io::Error::from_raw_os_error(errno))
                    .cannot(format_args!("upload {:?}", target.join(path)))
            })
        };
        let outcomes: Vec<_> = servers.iter().map(flush).collect();
        outcomes.into_iter().collect()
    }

    fn attach(&self, prefix: &Prefix, owner: &Credentials) -> io::Result<UnixStream> {
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let number = device.as_raw_fd().to_string();
        let options = [
            ("source", "s3"),
            ("subtype", "s3"),
            ("fd", &number),
            ("rootmode", "40000"),
            ("user_id", "0"),
            ("group_id", "0"),
            ("allow_other", ""),
            ("default_permissions", ""),
        ];
        let root = new_file_system("fuse", &options)?;
        let stat = statx(&root, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        let (mut control, theirs) = UnixStream::pair()?;
        let orders: Orders =
            (prefix.name.clone(), owner.uid.as_raw(), owner.gid.as_raw(), stat.stx_dev_minor);
        message::send(&mut control, &orders)?;
        self.hand_over([device.as_fd(), theirs.as_fd()])?;
        create_mount_point(target(prefix), false, owner)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        mount::move_mount(&root, c"", CWD, target(prefix), flags)?;
        if !prefix.writable {
            set_writable(target(prefix), false);
        }
        Ok(control)
    }

    /// Passes a mount's descriptors to the server, which is started if there is none or root has killed it.
    fn hand_over(&self, descriptors: [BorrowedFd; 2]) -> io::Result<()> {
        let mut server = lock(&self.server);
        if server.as_ref().is_some_and(|socket| handover::send(socket, descriptors).is_ok()) {
            return Ok(());
        }
        handover::send(server.insert(self.start_server()?), descriptors)
    }

    fn start_server(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let folder = CString::new(format!("/proc/1/fd/{}", self.disk.as_raw_fd()))?;
        helpers::start(server::NAME, theirs.as_fd(), rustix::stdio::stderr(), folder)?;
        Ok(ours)
    }
}

fn target(prefix: &Prefix) -> &Path {
    Path::new(OsStr::from_bytes(&prefix.target))
}
