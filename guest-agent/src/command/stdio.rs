//! A command's stdin, stdout and stderr: pipes, or a terminal.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rustix::fs::{self, Mode};
use rustix::io::{Result, ioctl_fionbio};
use rustix::pipe::{self, PipeFlags};
use rustix::process::Uid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use thawbox_guest_protocol::agent::TerminalSize;

use super::input::Stdin;
use super::output::Output;
use crate::devices::Devices;

/// The command's side: its descriptors 0, 1 and 2.
pub type ChildEnds = [Arc<OwnedFd>; 3];

/// The agent's side.
pub struct Streams {
    pub stdin: Stdin,
    pub outputs: [Output; 2],
    pub master: Option<Weak<OwnedFd>>,
    pub slave: Option<OwnedFd>,
}

/// A pipe between the agent, whose end does not block, and a command.
pub struct Pipe {
    ours: Arc<OwnedFd>,
    theirs: Arc<OwnedFd>,
}

impl Pipe {
    pub fn from_command() -> Result<Self> {
        pipe::pipe_with(PipeFlags::CLOEXEC).and_then(|(reader, writer)| Self::new(reader, writer))
    }

    fn to_command() -> Result<Self> {
        pipe::pipe_with(PipeFlags::CLOEXEC).and_then(|(reader, writer)| Self::new(writer, reader))
    }

    fn new(ours: OwnedFd, theirs: OwnedFd) -> Result<Self> {
        ioctl_fionbio(&ours, true)?;
        // Opening `/dev/stdout` checks this mode. Only who may inspect the process can reach the pipe at all.
        fs::fchmod(&ours, Mode::from_raw_mode(0o666))?;
        Ok(Self { ours: Arc::new(ours), theirs: Arc::new(theirs) })
    }
}

/// Stdin is a third pipe if the command `has_input`, and otherwise `null`.
pub fn piped(
    [stdout, stderr]: [Pipe; 2],
    has_input: bool,
    null: Arc<OwnedFd>,
) -> Result<(Streams, ChildEnds)> {
    let (stdin, theirs) = match has_input.then(Pipe::to_command).transpose()? {
        Some(pipe) => (Stdin::new(pipe.ours, false), pipe.theirs),
        None => (Stdin::default(), null),
    };
    let outputs = [Output::new(stdout.ours), Output::new(stderr.ours)];
    Ok((Streams { stdin, outputs, master: None, slave: None }, [theirs, stdout.theirs, stderr.theirs]))
}

/// A new terminal that belongs to `owner`.
pub fn terminal(
    devices: &Devices,
    size: TerminalSize,
    has_input: bool,
    owner: Uid,
) -> Result<(Streams, ChildEnds)> {
    let master = Arc::new(devices.new_terminal()?);
    pty::unlockpt(&master)?;
    let slave =
        pty::ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    fs::fchown(&slave, Some(owner), None)?;
    resize(&master, size)?;
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;

    let theirs = Arc::new(rustix::io::fcntl_dupfd_cloexec(&slave, 0)?);
    let streams = Streams {
        stdin: if has_input { Stdin::new(master.clone(), true) } else { Stdin::default() },
        master: Some(Arc::downgrade(&master)),
        outputs: [Output::new(master), Output::default()],
        slave: Some(slave),
    };
    Ok((streams, [theirs.clone(), theirs.clone(), theirs]))
}

pub fn resize(master: &OwnedFd, size: TerminalSize) -> Result<()> {
    termios::tcsetwinsize(
        master,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )
}
