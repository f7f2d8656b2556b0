//! The monitor's stdin and stdout, which lead to its supervisor.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::task::{Context, Poll, Waker};
use std::thread;

use thawbox_protocol::message;
use thawbox_protocol::monitor::{ACTIVITY_PORT, Answer, CONTROL_PORT, Job, VERSION};
use thawbox_protocol::mux::{Channel, Mux, Side};

use crate::error::{Error, HostContext};

use crate::jail::{Role, SeccompGuard};
use crate::{failure, log};

const HIGHEST_EXPECTED_DESCRIPTOR: i32 = 1023;

/// Until [`Self::start_reader`], it has no thread, since a jail can only be entered with one.
pub struct SupervisorLink {
    pub mux: Mux,
    pub control: Channel,
}

/// Reads the control channel before the reader thread has started, by feeding the mux itself.
struct InlineReader<'a>(&'a SupervisorLink);

/// The standard handle would read ahead.
struct Stdin;

impl SupervisorLink {
    /// Checks the protocol's version, and reads the job.
    pub fn connect() -> Result<(Self, Job), Error> {
        // The standard handle would buffer by line.
        let output = io::stdout().as_fd().try_clone_to_owned().host("use stdout")?;
        let mux = Mux::blocking(Side::Child, File::from(output));
        failure::report_to(mux.clone());
        log::send_to(mux.clone());
        let Ok(Some((CONTROL_PORT, control))) = feed_until(&mux, |context| mux.poll_accept(context)) else {
            mux.close();
            return Err(Error::NoSupervisor);
        };
        let supervisor = Self { mux, control };
        let job = match message::receive(&mut InlineReader(&supervisor)).host("read the job")? {
            VERSION => message::receive(&mut InlineReader(&supervisor)).host("read the job")?,
            other => return Err(Error::Version(other)),
        };
        Ok((supervisor, job))
    }

    pub fn answer(&self, answer: &Answer) -> Result<(), Error> {
        message::send(&mut &self.control, answer).host("answer the supervisor")
    }

    /// The channel for what a guest does on its volumes. It comes before any of the guest's own.
    pub fn activity(&self) -> Result<Channel, Error> {
        match feed_until(&self.mux, |context| self.mux.poll_accept(context)) {
            Ok(Some((ACTIVITY_PORT, channel))) => Ok(channel),
            _ => Err(Error::NoSupervisor),
        }
    }

    /// Starts a thread that touches no guest memory and waits for nothing else, so the end of stdin always ends the VM.
    pub fn start_reader(&self) -> Result<(), Error> {
        // Once there are threads, each growth of the table of descriptors waits for an RCU grace period.
        let _ = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdin(), HIGHEST_EXPECTED_DESCRIPTOR);
        let mux = self.mux.clone();
        let seccomp = SeccompGuard::new(Role::Stream);
        let read = move || {
            seccomp.apply();
            failure::exit(mux.read_from(Stdin).is_err().into())
        };
        thread::Builder::new().name("stream".into()).spawn(read).map(drop).host("start a thread")
    }
}

fn feed_until<T>(mux: &Mux, mut poll: impl FnMut(&Context) -> Poll<T>) -> io::Result<T> {
    loop {
        if let Poll::Ready(value) = poll(&Context::from_waker(Waker::noop())) {
            return Ok(value);
        }
        let mut buffer = [0; 16 << 10];
        match Stdin.read(&mut buffer)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => mux.feed(&buffer[..length])?,
        }
    }
}

impl Read for InlineReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        feed_until(&self.0.mux, |context| self.0.control.poll_receive(context, buffer))?
    }
}

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::retry_on_intr(|| rustix::io::read(rustix::stdio::stdin(), &mut *buffer))?)
    }
}
