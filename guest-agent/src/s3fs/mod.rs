//! Mounts S3 prefixes. Their file server is a child that runs this same program.

mod control;
mod fd_passing;
pub mod server;

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use control::{ControlRequest, MountArgs, UploadReport};
use rustix::mount::{self, UnmountFlags};
use thawbox_guest_protocol::agent::S3Mount;
use thawbox_protocol::{lock, message};

use crate::accounts::Credentials;
use crate::failure::Context;
use crate::mounts::{self, set_writable};
use crate::{fuse, helpers};

pub struct S3Mounts {
    /// The root of the writable disk, where files are kept while they are being written.
    disk: OwnedFd,
    mounted: Mutex<Vec<Mounted>>,
    /// The socket on which the server takes new mounts, once it has been started.
    server: Mutex<Option<UnixStream>>,
}

struct Mounted {
    spec: S3Mount,
    /// The socket to the thread that serves it.
    control: UnixStream,
    /// The hostname when it was last mounted or restored, which is the sandbox's id.
    sandbox: CString,
}

impl S3Mounts {
    pub fn new(disk: OwnedFd) -> Self {
        Self { disk, mounted: Mutex::default(), server: Mutex::default() }
    }

    /// Starts the server ahead of time, so that no restored guest has to.
    pub fn prepare(&self) -> io::Result<()> {
        let mut server = lock(&self.server);
        if server.is_none() {
            *server = Some(self.start_server()?);
        }
        Ok(())
    }

    /// Removes the mounts that are not `wanted`. Each is served until the last file on it is closed.
    pub fn retain(&self, wanted: &[S3Mount]) {
        let is_removed = |old: &mut Mounted| wanted.iter().all(|new| new.name != old.spec.name);
        for old in lock(&self.mounted).extract_if(.., is_removed) {
            // Root may have done it already.
            let _ = mount::unmount(target(&old.spec), UnmountFlags::DETACH);
        }
    }

    /// Adds the mounts that are missing, and empties the caches of the others. It does not wait for the store.
    pub fn apply(&self, wanted: &[S3Mount], owner: impl Fn() -> io::Result<Credentials>) -> io::Result<()> {
        let mut mounted = lock(&self.mounted);
        let mut reports = Vec::new();
        for new in wanted {
            let sandbox = rustix::system::uname().nodename().to_owned();
            if let Some(old) = mounted.iter_mut().find(|old| old.spec.name == new.name) {
                if old.spec != *new {
                    set_writable(target(new), new.writable);
                }
                let request =
                    ControlRequest::Restored { is_writable: new.writable, is_clone: old.sandbox != sandbox };
                reports.push(request.send(&old.control));
                old.spec = new.clone();
                old.sandbox = sandbox;
            } else {
                let control = self.attach(new, &owner()?);
                let control = control.cannot(format_args!("mount S3 on {}", target(new).display()))?;
                mounted.push(Mounted { spec: new.clone(), control, sandbox });
            }
        }
        for mut socket in reports.into_iter().flatten() {
            // What root has done to a mount must not keep a snapshot from being restored.
            let _ = message::receive::<UploadReport>(&mut socket);
        }
        Ok(())
    }

    /// Has all unsent writes uploaded. The error lists the files that still have some.
    pub fn flush(&self) -> io::Result<()> {
        match self.ask(ControlRequest::Flush)?.list_unsent() {
            Some(list) => Err(io::Error::other(list)),
            None => Ok(()),
        }
    }

    /// Fails with a warning if writes since `began`, the start of a command that has ended, are not in the store.
    pub fn check(&self, began: Instant) -> io::Result<()> {
        match self.ask(ControlRequest::Check(began.into()))?.warning() {
            Some(warning) => Err(io::Error::other(warning)),
            None => Ok(()),
        }
    }

    /// Sends the request to all writable mounts at once.
    fn ask(&self, request: ControlRequest) -> io::Result<UploadReport> {
        let send = |mounted: &Mounted| (target(&mounted.spec).to_owned(), request.send(&mounted.control));
        let sent = Vec::from_iter(lock(&self.mounted).iter().filter(|mount| mount.spec.writable).map(send));
        let mut all = UploadReport::default();
        for (target, socket) in sent {
            match socket.and_then(|mut socket| message::receive(&mut socket)) {
                Ok(report) => all.include(&target, report),
                // Root has removed the mount, which had nothing to upload, or has killed the server.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                Err(error) => return Err(error).cannot(format_args!("ask the server of {target:?}")),
            }
        }
        Ok(all)
    }

    fn attach(&self, spec: &S3Mount, owner: &Credentials) -> io::Result<UnixStream> {
        let (device, root) = fuse::create("s3")?;
        let (mut control, theirs) = UnixStream::pair()?;
        let args = MountArgs {
            name: spec.name.clone(),
            owner: (owner.uid.as_raw(), owner.gid.as_raw()),
            device_number: mounts::device_of(&root)?,
            is_writable: spec.writable,
        };
        message::send(&mut control, &args)?;
        self.pass_to_server([device.as_fd(), theirs.as_fd()])?;
        mounts::attach_at(&root, target(spec), false, owner)?;
        if !spec.writable {
            set_writable(target(spec), false);
        }
        Ok(control)
    }

    /// Passes a mount's descriptors to the server, which is started if there is none or root has killed it.
    fn pass_to_server(&self, descriptors: [BorrowedFd; 2]) -> io::Result<()> {
        let mut server = lock(&self.server);
        if server.as_ref().is_some_and(|socket| fd_passing::send(socket, &descriptors).is_ok()) {
            return Ok(());
        }
        fd_passing::send(server.insert(self.start_server()?), &descriptors)
    }

    fn start_server(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let folder = CString::new(format!("/proc/1/fd/{}", self.disk.as_raw_fd()))?;
        helpers::start(server::NAME, theirs.as_fd(), folder)?;
        Ok(ours)
    }
}

fn target(spec: &S3Mount) -> &Path {
    Path::new(OsStr::from_bytes(&spec.target))
}
