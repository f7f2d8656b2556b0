use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::task::{Context, Waker};
use std::thread;

use super::frame::Frame;
use super::{Mux, Side, WINDOW};

fn pair() -> (Mux, Mux) {
    let start = |side, socket: UnixStream| {
        let mux = Mux::blocking(side, socket.try_clone().unwrap());
        let reader = mux.clone();
        thread::spawn(move || reader.read_from(socket));
        mux
    };
    let (left, right) = UnixStream::pair().unwrap();
    (start(Side::Parent, left), start(Side::Child, right))
}

#[test]
fn a_full_channel_does_not_stall_another() {
    let (parent, child) = pair();
    let stalled = parent.open(1).unwrap();
    (&stalled).write_all(&vec![0; WINDOW]).unwrap();
    assert!(stalled.poll_send(&Context::from_waker(Waker::noop()), b"x").is_pending());

    let data: Vec<u8> = (0..5 * WINDOW).map(|index| (index % 251) as u8).collect();
    let busy = parent.open(2).unwrap();
    let _unread = child.accept_blocking().unwrap();
    let (port, far_end) = child.accept_blocking().unwrap();
    let mut received = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| (&far_end).read_to_end(&mut received).unwrap());
        (&busy).write_all(&data).unwrap();
        busy.finish();
    });
    assert_eq!(port, 2);
    assert!(received == data);
}

#[test]
fn dropping_a_channel_delivers_its_data_and_then_refuses_writes() {
    let (parent, child) = pair();
    (&parent.open(7).unwrap()).write_all(b"last words").unwrap();
    let (_, channel) = child.accept_blocking().unwrap();
    assert_eq!(std::io::read_to_string(&channel).unwrap(), "last words");
    assert_eq!((&channel).write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn a_peer_that_breaks_the_rules_ends_the_link() {
    let cases = [
        (vec![(1, Frame::Open(0)), (1, Frame::Data(WINDOW as u32 + 1))], WINDOW + 1, "more than its credit"),
        (vec![(1, Frame::Open(0)), (1, Frame::Credit(1))], 0, "credit it never had"),
        (vec![(1, Frame::Open(0)), (1, Frame::Open(0))], 0, "twice"),
        (vec![(2, Frame::Open(0))], 0, "not its own"),
    ];
    for (frames, padding, cause) in cases {
        let mut wire = Vec::new();
        for (id, frame) in frames {
            frame.encode(id, &mut wire);
        }
        wire.resize(wire.len() + padding, 0);
        let mux = Mux::blocking(Side::Parent, std::io::sink());
        let error = mux.read_from(wire.as_slice()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert!(mux.open(0).is_err());
    }
}
