//! Serves one connection from a client of the broker.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;

use thawbox_agent::{CommandService, Credentials, GuestInitializer};
use thawbox_guest_protocol::agent::{Failure, FailureKind, Op, Reply, Request};
use thawbox_protocol::message;
use thawbox_relay::layout::IMMUTABLE_FOLDER;

use crate::{filesystems, monitor_user, splice};

/// Speaks the part of the agent's protocol that is about commands, and also serves [`Op::Splice`].
pub struct Server {
    commands: CommandService,
    initializer: GuestInitializer,
    monitor_user: Option<Credentials>,
}

impl Server {
    pub fn start() -> io::Result<Self> {
        Ok(Self {
            commands: CommandService::without_limits()?,
            initializer: GuestInitializer::new()?,
            monitor_user: monitor_user::set_up()?,
        })
    }

    /// It needs a thread of its own, whose mounts it may replace.
    pub fn serve(&self, mut socket: UnixStream) -> io::Result<()> {
        // Nothing is read ahead, since what follows the request may be for a spliced program.
        let request = match message::receive(&mut socket) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            request => request?,
        };
        if let Err(error) = self.prepare(&request) {
            let failure = Failure { kind: FailureKind::Other, message: error.to_string() };
            return message::send(&mut socket, &Reply::Failed(failure));
        }
        match request.op {
            Op::Splice { program } => splice::run(socket, &program, self.monitor_user.as_ref()),
            op => {
                self.commands.serve(socket.into(), op);
                Ok(())
            }
        }
    }

    fn prepare(&self, request: &Request) -> io::Result<()> {
        if let Some(init) = &request.init {
            self.initializer.apply(init, || Ok(()))?;
        }
        match &request.op {
            Op::Exec(_) => filesystems::enter_private_mount(),
            Op::Splice { program } => {
                // Monitors must all have the first mount: locks and appends hold only among the users of one.
                if !program.starts_with(IMMUTABLE_FOLDER.as_bytes()) {
                    filesystems::enter_private_mount()?;
                }
                splice::check_program(program)
            }
            _ => Ok(()),
        }
    }
}
