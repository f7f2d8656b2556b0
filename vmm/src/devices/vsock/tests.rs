//! The device between a guest's driver and the supervisor's end of a mux.

pub mod fuzz;

use std::iter;
use std::task::Poll;

use thawbox_protocol::monitor::FIRST_RESERVED_PORT;
use thawbox_protocol::mux::{Channel, Mux, WIDE_WINDOW, WINDOW};
use thawbox_test_support::{Wire, now, pattern};
use zerocopy::{FromBytes, IntoBytes};

use super::packet::*;
use super::{MAX_CONNECTIONS, Vsock};
use crate::devices::virtio::Device;
use crate::devices::virtio::driver::Driver;
use crate::error::Error;

const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const PACKET: usize = 4096;
const PORTS: Ports = Ports { host: 80, guest: 1000 };
const OTHER: Ports = Ports { host: 80, guest: 1001 };

/// A device, and the supervisor's end of its mux.
fn device() -> (Vsock, Mux) {
    let wire = Box::leak(Box::<Wire>::default());
    (Vsock::new(wire.child.clone()), wire.parent.clone())
}

fn put(channel: &Channel, data: &[u8]) {
    assert!(matches!(channel.poll_send(&now(), data), Poll::Ready(Ok(sent)) if sent == data.len()));
}

/// What is waiting in `channel`, or `None` at the end of its stream.
fn take(channel: &Channel) -> Option<Vec<u8>> {
    let mut data = vec![0; WINDOW];
    let Poll::Ready(length) = channel.poll_receive(&now(), &mut data) else { return Some(Vec::new()) };
    data.truncate(length.unwrap());
    (!data.is_empty()).then_some(data)
}

struct Guest {
    driver: Driver,
    host: Mux,
    /// What the guest's packets say of its buffer: its size, and how much has been consumed.
    credit: (u32, u32),
}

impl Guest {
    fn new() -> Self {
        let (device, host) = device();
        Self::of(device, host)
    }

    fn of(device: Vsock, host: Mux) -> Self {
        let mut driver = Driver::start(device);
        for _ in 0..8 {
            driver.offer(TO_GUEST, &[], &[HEADER_BYTES + PACKET]);
        }
        Self { driver, host, credit: (1 << 20, 0) }
    }

    fn send_edited(&mut self, ports: Ports, operation: u16, data: &[u8], edit: impl FnOnce(&mut Header)) {
        let mut header = Header {
            source_cid: 3.into(),
            source_port: ports.guest.into(),
            destination_cid: 2.into(),
            destination_port: ports.host.into(),
            kind: STREAM.into(),
            operation: operation.into(),
            buffer_size: self.credit.0.into(),
            consumed: self.credit.1.into(),
            ..Header::default()
        };
        header.length.set(data.len() as u32);
        edit(&mut header);
        self.driver.offer(FROM_GUEST, &[header.as_bytes(), data], &[]);
        assert!(self.driver.collect(FROM_GUEST).is_some(), "the device has stopped reading");
    }

    fn send(&mut self, ports: Ports, operation: u16, data: &[u8]) {
        self.send_edited(ports, operation, data, |_| {});
    }

    fn shut_down(&mut self, ports: Ports, flags: u32) {
        self.send_edited(ports, SHUTDOWN, &[], |header| header.flags.set(flags));
    }

    fn receive(&mut self) -> Option<(Ports, Header, Vec<u8>)> {
        let used = self.driver.collect(TO_GUEST)?;
        self.driver.offer(TO_GUEST, &[], &[HEADER_BYTES + PACKET]);
        let (header, data) = Header::read_from_prefix(&used.bytes[..used.written]).unwrap();
        assert_eq!((header.source_cid.get(), header.destination_cid.get(), header.kind.get()), (2, 3, 1));
        assert_eq!(header.length.get() as usize, data.len());
        Some((
            Ports { host: header.source_port.get(), guest: header.destination_port.get() },
            header,
            data.into(),
        ))
    }

    #[track_caller]
    fn expect(&mut self, ports: Ports, operation: u16) -> Header {
        let (found, header, _) = self.receive().expect("a packet");
        assert_eq!((found, header.operation.get()), (ports, operation));
        header
    }

    /// Everything that the device has to send, which must all be data for `ports`.
    fn read(&mut self, ports: Ports) -> Vec<u8> {
        let packets = iter::from_fn(|| self.receive());
        let checked =
            packets.inspect(|(found, header, _)| assert_eq!((*found, header.operation.get()), (ports, DATA)));
        checked.flat_map(|(_, _, data)| data).collect()
    }

    /// The host's end of a new connection, and the credit that the guest was given.
    fn connect(&mut self, ports: Ports) -> (Channel, usize) {
        self.send(ports, REQUEST, &[]);
        let credit = self.expect(ports, RESPONSE).buffer_size.get();
        let Poll::Ready(Some((port, channel))) = self.host.poll_accept(&now()) else { panic!("no channel") };
        assert_eq!(port, ports.host);
        (channel, credit as usize)
    }

    /// Connects, and sends for as long as there is credit while the host reads nothing.
    fn connect_and_fill(&mut self, ports: Ports) -> (Channel, Vec<u8>) {
        let (channel, mut limit) = self.connect(ports);
        let data = pattern(0, 2 * WINDOW);
        let mut sent = 0;
        while sent < limit {
            assert!(limit <= data.len(), "the device takes more than it should hold");
            self.send(ports, DATA, &data[sent..limit]);
            sent = limit;
            while let Some((_, update, _)) = self.receive() {
                assert_eq!(update.operation.get(), CREDIT_UPDATE);
                limit = (update.consumed.get() + update.buffer_size.get()) as usize;
            }
        }
        (channel, data[..sent].to_vec())
    }

    /// Reads the host's end of a connection that the guest has closed.
    fn drain(&self, channel: &Channel) -> Vec<u8> {
        let parts = iter::from_fn(|| take(channel).inspect(|_| self.driver.run()));
        parts.inspect(|part| assert!(!part.is_empty(), "the stream has not ended")).flatten().collect()
    }
}

#[test]
fn the_guest_connects_to_the_host_which_answers_and_hangs_up() {
    let mut guest = Guest::new();
    assert_eq!([guest.driver.config(0), guest.driver.config(4)], [3, 0]);
    let (channel, _) = guest.connect(PORTS);
    guest.send(PORTS, DATA, b"ping");
    assert_eq!(take(&channel).unwrap(), b"ping");
    guest.send(PORTS, CREDIT_REQUEST, &[]);
    assert_eq!(guest.expect(PORTS, CREDIT_UPDATE).consumed.get(), 4);
    put(&channel, b"pong");
    drop(channel);
    assert_eq!(guest.receive().unwrap().2, b"pong");
    guest.expect(PORTS, RESET);
}

#[test]
fn the_host_connects_to_the_guest_which_accepts_or_refuses() {
    let mut guest = Guest::new();
    let channels = [52, 52].map(|port| guest.host.open(port).unwrap());
    let [(accepted, first, _), (refused, second, _)] = [(); 2].map(|()| guest.receive().unwrap());
    assert_eq!([first.operation.get(), second.operation.get()], [REQUEST; 2]);
    assert_eq!([accepted.guest, refused.guest], [52; 2]);
    guest.send(accepted, RESPONSE, &[]);
    guest.send(refused, RESET, &[]);
    assert_eq!(take(&channels[1]), None);
    put(&channels[0], b"ping");
    assert_eq!(guest.read(accepted), b"ping");
    guest.send(accepted, DATA, b"pong");
    assert_eq!(take(&channels[0]).unwrap(), b"pong");
}

#[test]
fn the_host_sends_no_more_than_the_guest_has_room_for() {
    let mut guest = Guest::new();
    guest.credit = (50_000, 0);
    let (channel, _) = guest.connect(PORTS);
    let data = pattern(0, 100_000);
    put(&channel, data);
    assert_eq!(guest.read(PORTS), data[..50_000]);
    // It consumes a little, shrinks its buffer below what is in flight, and then catches up.
    for (credit, due) in [((50_000, 7), 50_000..50_007), ((10, 7), 0..0), ((50_000, 50_007), 50_007..100_000)]
    {
        guest.credit = credit;
        guest.send(PORTS, CREDIT_UPDATE, &[]);
        assert_eq!(guest.read(PORTS), data[due]);
    }
}

#[test]
fn a_stalled_reader_holds_up_only_its_own_connection_and_loses_nothing() {
    let mut guest = Guest::new();
    let (stalled, sent) = guest.connect_and_fill(PORTS);
    let (other, _) = guest.connect(OTHER);
    guest.send(OTHER, DATA, b"ping");
    assert_eq!(take(&other).unwrap(), b"ping");
    put(&other, b"pong");
    assert_eq!(guest.read(OTHER), b"pong");

    let first = take(&stalled).unwrap();
    assert_eq!(guest.expect(PORTS, CREDIT_UPDATE).consumed.get() as usize, sent.len());
    guest.send(PORTS, DATA, b"end");
    guest.shut_down(PORTS, WILL_NOT_SEND | WILL_NOT_RECEIVE);
    guest.expect(PORTS, RESET);
    assert!([first, guest.drain(&stalled)].concat() == [&sent[..], b"end"].concat());
}

#[test]
fn a_guest_that_exceeds_its_credit_is_reset() {
    let mut guest = Guest::new();
    let (channel, sent) = guest.connect_and_fill(PORTS);
    assert!(channel.poll_closed(&now()).is_pending());
    guest.send(PORTS, DATA, b"!");
    guest.expect(PORTS, RESET);
    assert!(channel.poll_closed(&now()).is_ready(), "the news does not wait behind unread bytes");
    assert!(guest.drain(&channel) == sent);
}

#[test]
fn a_guest_gets_more_credit_once_the_host_reads_in_bulk_and_is_held_to_that() {
    let mut guest = Guest::new();
    let (channel, _) = guest.connect(PORTS);
    let data = pattern(0, WINDOW);
    for _ in 0..4 {
        guest.send(PORTS, DATA, data);
        assert!(take(&channel).unwrap() == data);
    }
    let (_, update, _) = iter::from_fn(|| guest.receive()).last().unwrap();
    assert_eq!(update.buffer_size.get() as usize, WIDE_WINDOW);
    for _ in 0..2 * WIDE_WINDOW / WINDOW {
        guest.send(PORTS, DATA, data);
    }
    assert!(iter::from_fn(|| guest.receive()).all(|(_, header, _)| header.operation.get() == CREDIT_UPDATE));
    guest.send(PORTS, DATA, b"!");
    guest.expect(PORTS, RESET);
    assert!(guest.drain(&channel) == data.repeat(2 * WIDE_WINDOW / WINDOW));
}

#[test]
fn either_side_can_stop_sending_and_still_receive() {
    let mut guest = Guest::new();
    let (channel, _) = guest.connect(PORTS);
    guest.send(PORTS, DATA, b"question");
    guest.shut_down(PORTS, WILL_NOT_SEND);
    assert_eq!(guest.drain(&channel), b"question");
    put(&channel, b"answer");
    assert_eq!(guest.read(PORTS), b"answer");
    guest.send(PORTS, DATA, b"broken promise");
    guest.expect(PORTS, RESET);

    let (channel, _) = guest.connect(OTHER);
    channel.finish();
    assert_eq!(guest.expect(OTHER, SHUTDOWN).flags.get(), WILL_NOT_SEND);
    guest.send(OTHER, DATA, b"answer");
    assert_eq!(take(&channel).unwrap(), b"answer");
    assert!(guest.receive().is_none());
}

#[test]
fn reserved_ports_and_nonsense_never_reach_the_host() {
    let mut guest = Guest::new();
    for ports in (FIRST_RESERVED_PORT..=u32::MAX).map(|host| Ports { host, ..PORTS }) {
        guest.send(ports, REQUEST, &[]);
        guest.expect(ports, RESET);
    }
    guest.send_edited(PORTS, REQUEST, &[], |header| header.kind.set(2));
    guest.expect(PORTS, RESET);
    guest.send_edited(PORTS, REQUEST, &[], |header| header.destination_cid.set(4));
    guest.send(PORTS, RESET, &[]);
    assert!(guest.receive().is_none() && guest.host.poll_accept(&now()).is_pending());

    for (operation, length) in [(DATA, 3), (DATA, u32::MAX), (99, 2)] {
        let (channel, _) = guest.connect(PORTS);
        guest.send_edited(PORTS, operation, b"xy", |header| header.length.set(length));
        guest.expect(PORTS, RESET);
        assert_eq!(take(&channel), None);
    }
}

#[test]
fn connections_are_capped_and_a_closed_one_counts_until_the_host_has_read_it() {
    let mut guest = Guest::new();
    let _open: Vec<_> =
        (1..MAX_CONNECTIONS as u32).map(|port| guest.connect(Ports { host: 1, guest: port })).collect();
    let (last, _) = guest.connect_and_fill(PORTS);
    guest.send(PORTS, RESET, &[]);
    let from_host = guest.host.open(52).unwrap();
    guest.send(OTHER, REQUEST, &[]);
    guest.expect(OTHER, RESET);
    assert_eq!(take(&from_host), None);
    guest.drain(&last);
    guest.connect(OTHER);
}

#[test]
fn a_restored_copy_resets_old_connections_and_the_original_keeps_them() {
    let mut original = Guest::new();
    let channel = original.host.open(52).unwrap();
    let (old, ..) = original.receive().unwrap();
    original.send(old, RESPONSE, &[]);

    let (mut device, host) = device();
    assert!(matches!(device.restore(&[0xff]), Err(Error::BadState(_))));
    let mut copy = Guest { driver: original.driver.fork(device), host, ..original };
    copy.expect(old, RESET);
    let _new = copy.host.open(52).unwrap();
    assert_ne!(
        copy.receive().unwrap().0,
        old,
        "a late packet for the old connection would reach the new one"
    );

    put(&channel, b"still here");
    assert_eq!(original.read(old), b"still here");
    original.driver.initialize(original.driver.offered_features());
    assert_eq!(take(&channel), None, "a reset of the device ends its connections");
}

#[test]
fn the_fixture_of_its_state_is_read() {
    let super::VsockState { resets, opened } = postcard::from_bytes(&[1, 7, 8, 9]).unwrap();
    assert_eq!((resets, opened), (vec![Ports { host: 7, guest: 8 }], 9));
}
