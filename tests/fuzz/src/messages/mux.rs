//! Any frame from a mux's peer, while this end uses its channels at will.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::Poll;

use thawbox_protocol::mux::{Channel, MAX_CHANNELS, Mux, Side, WIDE_WINDOW, WINDOW};
use thawbox_test_support::{Input, now, pattern, reached};

pub(super) const OPEN: u32 = 1;
pub(super) const DATA: u32 = 2;
const CREDIT: u32 = 3;
pub(super) const FINISH: u32 = 4;
const CLOSE: u32 = 5;
const STOP_READING: u32 = 6;
const WIDEN: u32 = 7;
const MAX_STEPS: usize = 200;

pub(super) fn frame(id: u32, kind: u32, value: u32) -> Vec<u8> {
    [id, kind, value].map(u32::to_le_bytes).concat()
}

struct Output(Sender<Vec<u8>>);

impl Write for Output {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.send(data.into()).map(|()| data.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A channel, and counts of its bytes. Both directions carry [`pattern`].
struct Stream {
    channel: Channel,
    arrived: usize,
    read: usize,
    sent: usize,
    /// The credit that this end has given, and that the peer has.
    given: usize,
    taken: usize,
    /// The window that this end has given, and that the peer has.
    window: usize,
    peer_window: usize,
}

struct Model {
    mux: Mux,
    output: Receiver<Vec<u8>>,
    streams: BTreeMap<u32, Stream>,
    next_id: u32,
    has_ended: bool,
}

/// Feeds frames to the supervisor's end of a mux, which must end exactly when a rule is broken.
pub fn mux(data: &[u8]) {
    let (sender, output) = channel();
    let mux = Mux::blocking(Side::Parent, Output(sender));
    let mut model = Model { mux, output, streams: BTreeMap::new(), next_id: 0, has_ended: false };
    let mut input = Input::new(data);
    input.repeat(MAX_STEPS, |input| {
        let other = input.mostly_below(8) as u32;
        let id = input.pick(&Vec::from_iter(model.streams.keys().copied().chain([other])));
        match input.below(16) {
            0..8 if !model.has_ended => model.send_frame(id, input),
            8 if !model.has_ended => {
                let opened = model.mux.open(80).unwrap();
                model.add(model.next_id, opened);
                model.next_id += 2;
            }
            9 => drop(model.streams.remove(&id)),
            _ => {
                if let Some(stream) = model.streams.get_mut(&id) {
                    stream.use_locally(input);
                }
            }
        }
        model.check_output();
    });
    if !model.has_ended && input.one_in(16) {
        model.flood();
    }
    model.mux.close();
    for stream in model.streams.values_mut() {
        stream.read(WIDE_WINDOW);
        assert!(model.has_ended || stream.read == stream.arrived, "what has arrived outlasts the mux");
        assert!(matches!(stream.channel.poll_readable(&now()), Poll::Ready(Ok(0) | Err(_))));
    }
}

fn length(input: &mut Input) -> usize {
    let limit = input.pick(&[16, 16, 16, 5000, 5000, WINDOW as u64 / 2]);
    input.below(limit) as usize
}

impl Model {
    fn add(&mut self, id: u32, channel: Channel) {
        self.streams.insert(
            id,
            Stream {
                channel,
                arrived: 0,
                read: 0,
                sent: 0,
                given: 0,
                taken: 0,
                window: WINDOW,
                peer_window: WINDOW,
            },
        );
    }

    fn send_frame(&mut self, id: u32, input: &mut Input) {
        let stream = self.streams.get_mut(&id);
        let usual = match stream {
            None if id % 2 == 1 => OPEN,
            _ => input.pick(&[DATA, DATA, DATA, DATA, DATA, CREDIT, CREDIT, FINISH, CLOSE]),
        };
        let kind = if input.one_in(64) { input.mostly_below(8) as u32 } else { usual };
        let mut value = input.edge() as u32;
        let mut body = &[][..];
        let is_fair = match (kind, stream) {
            (OPEN, stream) => stream.is_none() && id % 2 == 1,
            (DATA, stream) => {
                body = pattern(stream.as_ref().map_or(0, |stream| stream.arrived), length(input));
                value = body.len() as u32;
                stream.is_none_or(|stream| {
                    stream.arrived += body.len();
                    stream.arrived <= stream.given + stream.window
                })
            }
            (CREDIT, Some(stream)) => {
                value = if input.one_in(32) { value } else { (stream.sent - stream.taken) as u32 };
                stream.taken += value as usize;
                stream.taken <= stream.sent
            }
            (WIDEN, Some(stream)) => {
                stream.peer_window = WIDE_WINDOW;
                true
            }
            _ => matches!(kind, CREDIT | FINISH | CLOSE | STOP_READING | WIDEN),
        };
        let bytes = [&frame(id, kind, value)[..], body].concat();
        let (head, tail) = bytes.split_at(input.below(bytes.len() as u64 + 1) as usize);
        assert_eq!(self.mux.feed(head).and_then(|()| self.mux.feed(tail)).is_ok(), is_fair);
        if !is_fair {
            self.mux.close();
            self.has_ended = true;
            reached(if kind == DATA { "overrun window" } else { "broken rule" });
        } else if kind == OPEN {
            let Poll::Ready(Some((port, channel))) = self.mux.poll_accept(&now()) else {
                panic!("no channel")
            };
            assert_eq!(port, value);
            self.add(id, channel);
        }
    }

    fn check_output(&mut self) {
        let output = self.output.try_iter().collect::<Vec<_>>().concat();
        let mut rest = &output[..];
        while let Some(header) = rest.split_off(..12) {
            let [id, kind, value] = [0, 1, 2].map(|index| u32::from_le_bytes(header.as_chunks().0[index]));
            let body = rest.split_off(..if kind == DATA { value as usize } else { 0 }).unwrap();
            match (kind, self.streams.get_mut(&id)) {
                (DATA, Some(stream)) => {
                    assert!(body == pattern(stream.sent, body.len()));
                    stream.sent += body.len();
                    assert!(
                        stream.sent <= stream.taken + stream.peer_window,
                        "more is in flight than the peer allows"
                    );
                }
                (CREDIT, Some(stream)) => {
                    stream.given += value as usize;
                    assert!(stream.given <= stream.read, "credit is given for what is still held");
                    reached("returned credit");
                }
                (WIDEN, Some(stream)) => stream.window = WIDE_WINDOW,
                (OPEN | FINISH, Some(_)) | (CLOSE, None) => {}
                _ => panic!("frame {kind} makes no sense for channel {id}"),
            }
        }
        assert!(rest.is_empty());
    }

    fn flood(&mut self) {
        let ids = (0..MAX_CHANNELS as u32 + 8).map(|number| 2 * number + 1001);
        let frames = ids.filter(|id| !self.streams.contains_key(id)).map(|id| frame(id, OPEN, 80));
        self.mux.feed(&frames.collect::<Vec<_>>().concat()).unwrap();
        let accept = || if let Poll::Ready(next) = self.mux.poll_accept(&now()) { next } else { None };
        assert_eq!(std::iter::from_fn(accept).count() + self.streams.len(), MAX_CHANNELS);
        reached("too many channels");
    }
}

impl Stream {
    fn use_locally(&mut self, input: &mut Input) {
        match input.below(16) {
            0..8 => self.read(2 * length(input)),
            8..15 => drop(self.channel.poll_send(&now(), pattern(self.sent, 2 * length(input)))),
            _ => self.channel.finish(),
        }
    }

    fn read(&mut self, limit: usize) {
        let Poll::Ready(Ok(waiting)) = self.channel.poll_readable(&now()) else { return };
        assert!(waiting <= self.window && self.read + waiting <= self.arrived);
        let mut data = vec![0; waiting.min(limit)];
        assert!(self.channel.poll_receive(&now(), &mut data).is_ready());
        assert!(data == pattern(self.read, data.len()));
        self.read += data.len();
    }
}

#[test]
fn seeded() {
    let states = ["overrun window", "broken rule", "returned credit", "too many channels"];
    thawbox_test_support::check_seeds(mux, 2000, &states);
}
