//! Any packet from the guest, while the host opens, reads, writes and drops channels at will.

use std::collections::BTreeMap;
use std::task::Poll;

use thawbox_protocol::monitor::FIRST_RESERVED_PORT;
use thawbox_protocol::mux::{Channel, WIDE_WINDOW, WINDOW};
use thawbox_test_support::{Input, Wire, now, pattern, reached};

use super::{Guest, PORTS, TO_GUEST, Vsock};
use crate::devices::vsock::connection::FIRST_CREDIT;
use crate::devices::vsock::packet::*;

const MAX_STEPS: usize = 96;

/// What is known of a connection. Both directions carry [`pattern`].
#[derive(Default)]
struct Stream {
    /// The host's end, until it is dropped.
    channel: Option<Channel>,
    guest_sent: usize,
    host_read: usize,
    host_sent: usize,
    guest_read: usize,
    /// The furthest that any of the guest's packets has allowed the device to send.
    credit: u64,
    is_reset: bool,
}

struct Model {
    guest: Guest,
    streams: BTreeMap<Ports, Stream>,
}

/// Drives virtio-vsock from both sides.
pub fn vsock(data: &[u8]) {
    let wire = Wire::default();
    let guest = Guest::of(Vsock::new(wire.child.clone()), wire.parent.clone());
    let mut model = Model { guest, streams: BTreeMap::new() };
    Input::new(data).repeat(MAX_STEPS, |input| {
        let ports = model.choose(input);
        match input.below(16) {
            0..8 => model.send(ports, input),
            8 => model.connect_from_host(input),
            9 => {
                let room = input.pick(&[0, 1, 100, 70_000]);
                model.guest.driver.offer(TO_GUEST, &[], &[HEADER_BYTES + room]);
            }
            10 => model.receive(),
            _ => {
                if let Some(stream) = model.streams.get_mut(&ports) {
                    stream.act_as_host(input);
                }
            }
        }
    });
    model.finish();
}

fn length(input: &mut Input) -> usize {
    let limit = input.pick(&[16, 16, 300, 5000, 5000, WINDOW as u64 + 2]);
    input.below(limit) as usize
}

impl Model {
    fn choose(&self, input: &mut Input) -> Ports {
        let open = self.streams.iter().filter(|(_, stream)| !stream.is_reset).map(|(ports, _)| *ports);
        let other = Ports { host: input.mostly(PORTS.host.into()) as u32, guest: input.below(3) as u32 };
        input.pick(&Vec::from_iter(open.flat_map(|ports| [ports; 4]).chain([other])))
    }

    fn send(&mut self, ports: Ports, input: &mut Input) {
        let is_open = self.streams.get(&ports).is_some_and(|stream| !stream.is_reset);
        let usual = if is_open { input.pick(&[DATA, DATA, DATA, CREDIT_UPDATE]) } else { REQUEST };
        let operation = if input.one_in(6) { input.below(9) as u16 } else { usual };
        if operation == REQUEST {
            // So that no packet of an earlier connection is taken for this one's.
            self.receive();
        }
        let mut unknown = Stream::default();
        let stream = self.streams.get_mut(&ports).unwrap_or(&mut unknown);
        let payload = pattern(stream.guest_sent, if operation == DATA { length(input) } else { 0 });
        let claimed = input.mostly(payload.len() as u64) as u32;
        let size = input.pick(&[1 << 18, 1 << 18, 5000, 10, 0]);
        let credit = (input.mostly(size) as u32, input.mostly(stream.guest_read as u64) as u32);
        let flags = input.mostly_below(4) as u32;
        let flaw = input.below(64);
        self.guest.credit = credit;
        self.guest.send_edited(ports, operation, payload, |header| {
            header.length = claimed.into();
            header.flags = flags.into();
            match flaw {
                61 => header.kind.set(2),
                62 => header.source_cid.set(HOST_CID),
                63 => header.destination_cid.set(GUEST_CID),
                _ => {}
            }
        });
        if flaw < 62 {
            stream.guest_sent += if operation == DATA { payload.len().min(claimed as usize) } else { 0 };
            stream.is_reset |= operation == RESET;
        }
        if let Poll::Ready(Some((port, channel))) = self.guest.host.poll_accept(&now()) {
            assert!(operation == REQUEST && flaw < 61 && port == ports.host && port < FIRST_RESERVED_PORT);
            self.streams.insert(ports, Stream { channel: Some(channel), ..Stream::default() });
        }
        let allowed = u64::from(credit.0) + u64::from(credit.1);
        self.streams.entry(ports).and_modify(|stream| stream.credit = stream.credit.max(allowed));
    }

    fn connect_from_host(&mut self, input: &mut Input) {
        self.receive();
        let port = 52 + input.below(2) as u32;
        let channel = Some(self.guest.host.open(port).unwrap());
        // The guest may have taken the ports that the device would use.
        if let Some((ports, header, _)) = self.guest.receive() {
            assert_eq!((ports.guest, header.operation.get()), (port, REQUEST));
            self.streams.insert(ports, Stream { channel, credit: FIRST_CREDIT.into(), ..Stream::default() });
        }
    }

    /// Takes all that the device has for the guest.
    fn receive(&mut self) {
        while let Some((ports, header, data)) = self.guest.receive() {
            let operation = header.operation.get();
            let Some(stream) = self.streams.get_mut(&ports) else {
                assert_eq!(operation, RESET, "only a reset is sent where there is no connection");
                continue;
            };
            assert!(data == pattern(stream.guest_read, data.len()));
            stream.guest_read += data.len();
            assert!(stream.guest_read <= stream.host_sent && stream.guest_read as u64 <= stream.credit);
            stream.is_reset |= operation == RESET;
            if !data.is_empty() {
                reached("data for the guest");
            }
        }
        for stream in self.streams.values().filter(|stream| !stream.is_reset) {
            let held = stream.guest_sent - stream.host_read;
            let window = if stream.host_read > WINDOW { WIDE_WINDOW } else { WINDOW };
            assert!(stream.channel.is_none() || held <= 2 * window, "{held} bytes are held");
            if held > WINDOW {
                reached("full channel");
            }
        }
    }

    /// A connection that is still open has lost nothing, and a reset of the device ends them all.
    fn finish(mut self) {
        self.receive();
        for stream in self.streams.values_mut().filter(|stream| stream.channel.is_some()) {
            while stream.read_as_host(WINDOW) > 0 {
                self.guest.driver.run();
            }
            assert!(stream.is_reset || stream.host_read == stream.guest_sent);
        }
        self.guest.driver.initialize(self.guest.driver.offered_features());
        for channel in self.streams.values().filter_map(|stream| stream.channel.as_ref()) {
            assert!(channel.poll_closed(&now()).is_ready());
        }
    }
}

impl Stream {
    fn act_as_host(&mut self, input: &mut Input) {
        let Some(channel) = &self.channel else { return };
        match input.below(16) {
            0..8 => {
                if let Poll::Ready(Ok(sent)) =
                    channel.poll_send(&now(), pattern(self.host_sent, length(input)))
                {
                    self.host_sent += sent;
                }
            }
            8..14 => _ = self.read_as_host(length(input)),
            14 => channel.finish(),
            _ => self.channel = None,
        }
    }

    fn read_as_host(&mut self, limit: usize) -> usize {
        let Some(channel) = &self.channel else { return 0 };
        let Poll::Ready(Ok(waiting @ 1..)) = channel.poll_readable(&now()) else { return 0 };
        let mut data = vec![0; waiting.min(limit)];
        assert!(
            matches!(channel.poll_receive(&now(), &mut data), Poll::Ready(Ok(read)) if read == data.len())
        );
        assert!(data == pattern(self.host_read, data.len()));
        self.host_read += data.len();
        assert!(self.host_read <= self.guest_sent);
        reached("data for the host");
        data.len()
    }
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(
        vsock,
        1000,
        &["data for the guest", "data for the host", "full channel"],
    );
}
