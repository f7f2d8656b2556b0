//! The monitor's stdin and stdout, which lead to its supervisor.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::task::{Context, Poll, Waker};
use std::thread;

use thawbox_protocol::link::{Channel, Link, Side};
use thawbox_protocol::message;
use thawbox_protocol::monitor::{ACTIVITY_PORT, CONTROL_PORT, Job, VERSION};

use crate::error::{Error, HostContext};
use crate::failure;
use crate::jail::{Role, Seal};

/// Until [`Self::listen`], it has no thread, since a jail can only be entered with one.
pub struct Supervisor {
    pub link: Link,
    pub control: Channel,
}

/// Reads a channel of a link that nobody else feeds.
struct Unattended<'a>(&'a Supervisor);

/// The standard handle would read ahead.
struct Stdin;

impl Supervisor {
    pub fn greet() -> Result<(Self, Job), Error> {
        // The standard handle would buffer by line.
        let output = io::stdout().as_fd().try_clone_to_owned().host("use stdout")?;
        let link = Link::blocking(Side::Child, File::from(output));
        failure::report_to(link.clone());
        let Ok(Some((CONTROL_PORT, control))) = feed_until(&link, |context| link.poll_accept(context)) else {
            link.close();
            return Err(Error::NoSupervisor);
        };
        let supervisor = Self { link, control };
        let job = match message::receive(&mut Unattended(&supervisor)).host("read the job")? {
            VERSION => message::receive(&mut Unattended(&supervisor)).host("read the job")?,
            other => return Err(Error::Version(other)),
        };
        Ok((supervisor, job))
    }

    /// The channel for what a guest does on its shares. It comes before any of the guest's own.
    pub fn activity(&self) -> Result<Channel, Error> {
        match feed_until(&self.link, |context| self.link.poll_accept(context)) {
            Ok(Some((ACTIVITY_PORT, channel))) => Ok(channel),
            _ => Err(Error::NoSupervisor),
        }
    }

    /// Starts a thread that touches no guest memory and waits for nothing else, so the end of stdin always ends the VM.
    pub fn listen(&self) -> Result<(), Error> {
        let (link, seal) = (self.link.clone(), Seal::new(Role::Stream));
        let read = move || {
            seal.apply();
            failure::exit(link.read_from(Stdin).is_err().into())
        };
        thread::Builder::new().name("stream".into()).spawn(read).map(drop).host("start a thread")
    }
}

fn feed_until<T>(link: &Link, mut poll: impl FnMut(&Context) -> Poll<T>) -> io::Result<T> {
    loop {
        if let Poll::Ready(value) = poll(&Context::from_waker(Waker::noop())) {
            return Ok(value);
        }
        let mut buffer = [0; 16 << 10];
        match Stdin.read(&mut buffer)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => link.feed(&buffer[..length])?,
        }
    }
}

impl Read for Unattended<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        feed_until(&self.0.link, |context| self.0.control.poll_receive(context, buffer))?
    }
}

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::retry_on_intr(|| rustix::io::read(rustix::stdio::stdin(), &mut *buffer))?)
    }
}
