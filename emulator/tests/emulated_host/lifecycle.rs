//! How the emulated host starts, stops and dies.

use std::collections::HashSet;
use std::fs;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::getsid;
use thawbox_emulator::Emulator;
use thawbox_guest_protocol::agent::{Op, Reply};
use thawbox_protocol::message::receive;

use crate::host::{Host, block_on};

crate::tests![
    when_qemu_is_killed_connections_end_and_the_next_call_starts_another,
    when_the_broker_is_killed_qemu_dies_and_the_next_call_starts_another,
    stopping_ends_qemu_and_leaves_nothing,
    racing_callers_start_one_detached_broker,
    a_failed_start_quotes_qemu,
    a_missing_broker_is_named,
];

fn is_replaced_after(host: &Host, kill: impl FnOnce()) {
    let folder = host.broker_dir();
    let mut command = host.start("read never", "".as_ref());
    kill();
    receive::<Reply>(&mut command).unwrap_err();
    assert!(!host.emulator.is_running());
    assert_eq!(host.request(Op::Ping).1, Reply::Done);
    assert_eq!(fs::read_dir(folder).unwrap().count(), 3, "only the new broker's sockets and log remain");
}

fn when_qemu_is_killed_connections_end_and_the_next_call_starts_another(host: &Host) {
    let (broker, qemu) = host.processes();
    is_replaced_after(host, || {
        qemu.kill();
        broker.wait();
    });
}

fn when_the_broker_is_killed_qemu_dies_and_the_next_call_starts_another(host: &Host) {
    let (broker, qemu) = host.processes();
    is_replaced_after(host, || {
        broker.kill();
        qemu.wait();
        broker.wait();
    });
}

fn stopping_ends_qemu_and_leaves_nothing(host: &Host) {
    let (broker, qemu) = host.processes();
    let folder = host.broker_dir();
    let mut command = host.start("read never", "".as_ref());
    assert!(host.emulator.is_running());
    host.stop();
    assert!(qemu.has_ended());
    assert!(!host.emulator.is_running());
    receive::<Reply>(&mut command).unwrap_err();
    broker.wait();
    assert!(!folder.exists());
}

fn racing_callers_start_one_detached_broker(host: &Host) {
    host.stop();
    let (mut kept, inheritable) = UnixStream::pair().unwrap();
    fcntl_setfd(&inheritable, FdFlags::empty()).unwrap();
    let starts = AtomicU32::new(0);
    let count = |line: &str| {
        starts.fetch_add(line.starts_with("starting").into(), Ordering::Relaxed);
    };
    let brokers: HashSet<_> = thread::scope(|scope| {
        let call = || rustix::net::sockopt::socket_peercred(host.connect(&count).unwrap()).unwrap().pid;
        let callers: Vec<_> = (0..16).map(|_| scope.spawn(call)).collect();
        callers.into_iter().map(|caller| caller.join().unwrap()).collect()
    });
    assert_eq!((starts.into_inner(), brokers.len()), (1, 1));

    assert_ne!(getsid(Some(host.broker_pid())), getsid(None));
    drop(inheritable);
    kept.set_nonblocking(true).unwrap();
    assert_eq!(kept.read(&mut [0]).unwrap(), 0);
}

fn a_failed_start_quotes_qemu(_: &Host) {
    // QEMU needs more address space than this for its translated code alone.
    let host = Host::with_broker(&["/bin/sh", "-c", r#"ulimit -v 1000000; exec "$@""#, "sh"]);
    let error = host.connect(&|_| {}).unwrap_err().to_string();
    assert!(error.contains("stopped unexpectedly") && error.contains("Cannot allocate memory"), "{error}");
    assert!(!host.emulator.is_running());
}

fn a_missing_broker_is_named(_: &Host) {
    fn sendable<T: Send>(future: T) -> T {
        future
    }
    let host = Host::new();
    let emulator = Emulator::new(host.cache(), vec!["/no/such/broker".into()]);
    let error = block_on(sendable(emulator.connect(&|_| {}))).unwrap_err().to_string();
    assert!(error.contains("/no/such/broker: No such file"), "{error}");
}
