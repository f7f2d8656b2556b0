use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::task::{Context, Poll, Waker};
use std::thread;

use super::blocking::wait;
use super::frame::Frame;
use super::state::MAX_WIDE;
use super::{BULK, Channel, Mux, Side, WIDE_WINDOW, WINDOW};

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

fn accept(mux: &Mux) -> (u32, Channel) {
    wait(|context| mux.poll_accept(context)).unwrap()
}

/// Sends `length` bytes on a channel as the peer of `mux`, whatever its credit.
fn feed(mux: &Mux, id: u32, length: usize) -> std::io::Result<()> {
    let mut wire = Vec::new();
    Frame::Data(length as u32).encode(id, &mut wire);
    wire.resize(wire.len() + length, 0);
    mux.feed(&wire)
}

/// Opens a channel as the peer of `mux`, and has three windows read from it in steps.
fn read_in_steps(mux: &Mux, id: u32, step: usize) -> Channel {
    let mut wire = Vec::new();
    Frame::Open(0).encode(id, &mut wire);
    mux.feed(&wire).unwrap();
    let (_, channel) = accept(mux);
    for _ in 0..3 * WINDOW / step {
        feed(mux, id, step).unwrap();
        (&channel).read_exact(&mut vec![0; step]).unwrap();
    }
    channel
}

#[test]
fn only_a_few_channels_that_are_read_in_bulk_get_a_wide_window() {
    let with_wide_channels = |count: usize| {
        let mux = Mux::blocking(Side::Parent, std::io::sink());
        let channels: Vec<_> =
            (0..count as u32).map(|index| read_in_steps(&mux, 3 + 2 * index, WINDOW)).collect();
        (mux, channels)
    };
    for (others, step) in [(0, BULK / 2), (MAX_WIDE, WINDOW)] {
        let (mux, _others) = with_wide_channels(others);
        let _narrow = read_in_steps(&mux, 1, step);
        feed(&mux, 1, WINDOW).unwrap();
        feed(&mux, 1, 1).unwrap_err();
    }
    let (mux, mut others) = with_wide_channels(MAX_WIDE);
    others.pop();
    let _wide = read_in_steps(&mux, 1, WINDOW);
    feed(&mux, 1, WIDE_WINDOW).unwrap();
    feed(&mux, 1, 1).unwrap_err();
}

#[test]
fn a_sender_fills_a_wide_window_and_no_more() {
    let mux = Mux::blocking(Side::Parent, std::io::sink());
    let channel = mux.open(0).unwrap();
    let mut wire = Vec::new();
    Frame::Widen.encode(0, &mut wire);
    mux.feed(&wire).unwrap();
    let mut sent = 0;
    while let Poll::Ready(length) = channel.poll_send(&Context::from_waker(Waker::noop()), &[0; 100_000]) {
        sent += length.unwrap();
    }
    assert_eq!(sent, WIDE_WINDOW);
}

#[test]
fn large_and_small_writes_of_several_threads_arrive_intact() {
    let (parent, child) = pair();
    let data: Vec<u8> = (0..4 * WIDE_WINDOW).map(|index| (index % 251) as u8).collect();
    thread::scope(|scope| {
        for step in [1000, BULK, 2 * WIDE_WINDOW] {
            let near = parent.open(0).unwrap();
            let (_, far) = accept(&child);
            let data = &data;
            scope.spawn(move || data.chunks(step).try_for_each(|part| (&near).write_all(part)).unwrap());
            scope.spawn(move || {
                let mut received = Vec::new();
                (&far).read_to_end(&mut received).unwrap();
                assert!(received == *data);
            });
        }
    });
}

#[test]
fn a_full_channel_does_not_stall_another() {
    let (parent, child) = pair();
    let stalled = parent.open(1).unwrap();
    (&stalled).write_all(&vec![0; WINDOW]).unwrap();
    assert!(stalled.poll_send(&Context::from_waker(Waker::noop()), b"x").is_pending());

    let data: Vec<u8> = (0..5 * WINDOW).map(|index| (index % 251) as u8).collect();
    let busy = parent.open(2).unwrap();
    let _unread = accept(&child);
    let (port, far_end) = accept(&child);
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
    let (_, channel) = accept(&child);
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
