//! Look-ups, and the names and addresses that a guest asks to be connected to.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::Poll;

use thawbox_guest_protocol::network::{PORT, Reply, Request};
use thawbox_protocol::message;
use thawbox_test_support::{Input, Wire, assert_printable, now, reached};

use crate::host::Host;
use crate::{EgressProxy, Limits, Policy, Rule, Settings};

/// Pieces of every spelling that a URL parser or a resolver takes.
const PIECES: [&str; 28] = [
    "good",
    "bad",
    ".example",
    ".EXAMPLE",
    ".",
    "。",
    "127",
    "0x7f",
    "0177",
    "169.254",
    "10",
    "8",
    ".1",
    ".0.0.1",
    ".8.8.8",
    "１",
    "2130706433",
    "::",
    "::ffff:",
    "2606:4700::1",
    "[",
    "]",
    "%2e",
    "xn--",
    "ü",
    "\u{ad}",
    "@",
    "\n",
];
const WHOLE: [&str; 5] = ["good.example", "x.good.example", "bad.good.example", "8.8.8.8", "127.0.0.1"];

fn policy(allow: &[&str]) -> Policy {
    let mut policy = Policy::default();
    for rule in allow {
        policy.allow(Rule::allowing(rule).unwrap(), false);
    }
    policy.deny(Rule::denying("bad.good.example").unwrap());
    policy
}

fn name(input: &mut Input) -> String {
    let whole = if input.any() { input.pick(&WHOLE) } else { "" };
    let mut bytes = [&input.text(2, &PIECES), whole, &input.text(2, &PIECES)].concat().into_bytes();
    if input.one_in(8) {
        input.damage(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into()
}

/// Has the policy check a destination, and a proxy answer a request for it.
pub fn network(data: &[u8]) {
    let mut input = Input::new(data);
    let name = name(&mut input);
    let port = input.mostly(443) as u16;
    if let Some(host) = Host::parse(&name) {
        check(&host, port);
    }
    let request = if input.any() { Request::ConnectFramed(name, port) } else { Request::Lookup(name) };
    serve(&input.message(&request));
}

fn check(host: &Host, port: u16) {
    let text = host.to_string();
    assert_eq!(Host::parse(&text).as_ref(), Some(host), "a host has one spelling");
    assert!(text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_' | b':')));
    let is_good = text.ends_with(".good.example") && text != "bad.good.example" && port == 443;
    assert_eq!(policy(&["*.good.example:443"]).check(host, port).is_ok(), is_good, "{text}");
    let is_open = policy(&["*"]).check(host, port).is_ok();
    match host {
        Host::Name(name) => {
            let last = name.rsplit('.').next().unwrap();
            assert!(
                !last.bytes().all(|byte| byte.is_ascii_digit()),
                "a resolver takes {name} for an address"
            );
        }
        Host::Address(IpAddr::V4(address)) => {
            let is_local = address.is_loopback() || address.is_private() || address.is_link_local();
            assert!(!is_open || !(is_local || address.is_unspecified()), "{address}");
            reached(if is_open { "public address" } else { "private address" });
        }
        Host::Address(IpAddr::V6(address)) => {
            assert!(!is_open || address.segments()[0] >> 13 == 1, "{address}")
        }
    }
}

/// The proxy's connection limit is zero, so it refuses each one before it would dial.
fn serve(request: &[u8]) {
    let (sender, events) = mpsc::channel();
    let proxy = EgressProxy::new(Settings {
        policy: policy(&["*.good.example:443"]),
        secrets: Vec::new(),
        limits: Limits { bandwidth: None, total: Some(0), connections: 0 },
        proxy: None,
        roots: Vec::new(),
        sink: Arc::new(move |event| sender.send(event.clone()).unwrap()),
    });
    let wire = Wire::default();
    let guest = wire.child.open(PORT).unwrap();
    assert!(guest.poll_send(&now(), request).is_ready());
    guest.finish();
    let Poll::Ready(Some((_, channel))) = wire.parent.poll_accept(&now()) else { panic!("no channel") };
    assert!(pin!(proxy.unwrap().serve(channel)).poll(&mut now()).is_ready(), "the proxy waits for nothing");
    match (message::receive::<Reply>(&mut &guest), &Vec::from_iter(events.try_iter())[..]) {
        (Ok(reply), [event]) => {
            assert_eq!(reply == Reply::Granted, event.allowed);
            if let Some(reason) = &event.reason {
                assert_printable(reason);
            }
            if event.allowed {
                assert!(event.port.is_none() && event.host.ends_with(".good.example"), "{event:?}");
                reached("granted look-up");
            }
        }
        (Err(_), []) => reached("malformed request"),
        (reply, events) => panic!("{reply:?} is on record as {events:?}"),
    }
}

#[test]
fn seeded() {
    let states = ["public address", "private address", "granted look-up", "malformed request"];
    thawbox_test_support::check_seeds(network, 10_000, &states);
}
