//! Hands a connection to a program, on the emulated host.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{self, Access};
use thawbox_protocol::agent::Reply;

use crate::connection::Connection;
use crate::failure::{Context, invalid};
use crate::reaper::Child;
use crate::sys::spawn::Plan;

/// Starts `program` with the connection as its stdin and stdout, and the console as its stderr.
pub fn splice(connection: &mut Connection, program: &[u8]) -> io::Result<()> {
    let name = String::from_utf8_lossy(program);
    let program = [CString::new(program).map_err(|_| invalid("the program's path contains a NUL byte"))?];
    // The answer has to precede the program's output, so what can be checked is checked first.
    fs::access(&program[0], Access::EXEC_OK).cannot(format_args!("run {name}"))?;
    connection.send(&Reply::Done)?;
    let plan = Plan {
        programs: &program,
        argv: &program,
        env: &[],
        folders: &[c"/".into()],
        stdio: [connection.as_fd(), connection.as_fd(), rustix::stdio::stderr()],
        terminal: false,
        credentials: None,
        no_new_privileges: false,
        cgroup: None,
    };
    if let Err((_, errno)) = Child::spawn(&plan) {
        eprintln!("thawbox-agent: cannot run {name}: {errno}");
    }
    Ok(())
}
