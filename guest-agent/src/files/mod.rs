//! Operations on one file or folder, with the permissions of a user.

mod folders;
mod info;
mod labels;
mod moving;
mod paths;
mod reading;
#[cfg(test)]
mod tests;
mod watching;
mod writing;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use thawbox_guest_protocol::files::{Action, Message, Request};
use thawbox_protocol::message::{self, CHUNK};

use crate::accounts::{Accounts, Names, User};
use crate::connection::Connection;
use crate::failure::Context;

/// Serves `request` to its end. It is not inlined, so that other requests touch no more of the stack.
#[inline(never)]
pub fn serve(connection: &mut Connection, request: &Request, accounts: &Accounts, allows_sudo: bool) {
    let outcome = accounts.resolve(request.location.user.as_deref()).and_then(|user| {
        let names = accounts.names();
        user.run_as(request.privileged && allows_sudo, || perform(connection, request, &user, &names))
    });
    if let Err(error) = outcome
        && message::send(connection, &Message::Failed(error.into())).is_ok()
    {
        connection.linger();
    }
}

fn perform(connection: &mut Connection, request: &Request, user: &User, names: &Names) -> io::Result<()> {
    let path = &paths::locate(&request.location.path, user)?;
    let shown = path.display();
    let describe = |path: &Path| {
        let info = info::describe(path, names).cannot(format_args!("look at {}", path.display()))?;
        io::Result::Ok(Message::Info(info))
    };
    let last = match &request.action {
        Action::Stat => describe(path)?,
        Action::List(depth) => {
            let mut output = BufWriter::with_capacity(CHUNK, connection);
            let send = |info| message::send(&mut output, &Message::Info(info));
            folders::list(path, *depth, names, send).cannot(format_args!("list {shown}"))?;
            return finish(output);
        }
        Action::CreateDir => {
            folders::create(path).cannot(format_args!("create the folder {shown}"))?;
            describe(path)?
        }
        Action::Rename(to) => {
            let to = paths::locate(to, user)?;
            moving::rename(path, &to).cannot(format_args!("move {shown} to {}", to.display()))?;
            describe(&to)?
        }
        Action::Remove => {
            folders::remove(path).cannot(format_args!("remove {shown}"))?;
            Message::End
        }
        Action::Read => return reading::send(connection, path, names).cannot(format_args!("read {shown}")),
        Action::Write(labels) => {
            writing::receive(connection, path, labels).cannot(format_args!("write {shown}"))?;
            describe(path)?
        }
        Action::Watch(watch) => {
            return watching::serve(connection, path, *watch, names).cannot(format_args!("watch {shown}"));
        }
    };
    message::send(connection, &last)
}

/// Ends a run of messages.
fn finish(mut output: impl Write) -> io::Result<()> {
    message::send(&mut output, &Message::End)?;
    output.flush()
}
