//! Commands on a terminal.

use std::fs::File;
use std::io::Write;

use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use crate::harness::{Call, Host, Running};

/// The user's side of a terminal.
struct Terminal(File);

impl Terminal {
    fn new(rows: u16, columns: u16) -> Self {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        let terminal = Self(master.into());
        terminal.resize(rows, columns);
        terminal
    }

    fn start(&self, call: Call) -> Running {
        let name = pty::ptsname(&self.0, Vec::new()).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let slave = || rustix::fs::open(&name, flags, Mode::empty()).unwrap();
        call.stdin(slave()).stdout(slave()).start().heard_through(self.0.try_clone().unwrap())
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        termios::tcsetwinsize(&self.0, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    fn press(&self, keys: &str) {
        (&self.0).write_all(keys.as_bytes()).unwrap();
    }

    fn is_raw(&self) -> bool {
        !termios::tcgetattr(&self.0).unwrap().local_modes.intersects(LocalModes::ICANON | LocalModes::ECHO)
    }
}

#[test]
fn a_command_has_a_terminal_only_if_it_asks() {
    let host = Host::new();
    let vm = host.create("");
    vm.sh("! test -t 0 && ! test -t 1 && ! test -t 2");
    let script = "test -t 0 && test -t 1 && stty size </dev/tty && echo merged >&2";
    assert_eq!(vm.exec("-t").sh(script).succeeds(), "24 80\r\nmerged\r\n");
}

#[test]
fn the_terminal_takes_the_callers_size_and_follows_it() {
    let host = Host::new();
    let terminal = Terminal::new(31, 101);
    let script = "trap 'stty size; exit' WINCH; sleep 1000 & stty size; wait";
    let client = terminal.start(host.call("run -it").sh(script));
    client.prints("31 101");
    terminal.resize(50, 132);
    // It is not the client's controlling terminal, so the kernel sends nothing.
    client.process().signal(Signal::WINCH);
    client.prints("50 132");
    client.finish();
}

#[test]
fn keys_reach_the_command_and_the_callers_terminal_is_restored() {
    let host = Host::new();
    let vm = host.create("");
    let terminal = Terminal::new(24, 80);
    let client =
        terminal.start(vm.exec("-it").sh("echo ready; read name; echo hello $name; exec sleep 1000"));
    client.prints("ready");
    assert!(terminal.is_raw());
    terminal.press("adx\x7fa\r");
    client.prints("hello ada");
    terminal.press("\x03");
    client.exits(130);
    assert!(!terminal.is_raw());
}
