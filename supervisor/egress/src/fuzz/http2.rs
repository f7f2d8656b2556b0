//! What a guest sends on an inspected HTTP/2 connection.

use std::sync::Arc;

use thawbox_test_support::{Input, assert_printable, reached};
use tokio::sync::watch;

use crate::allowed::AllowedConnection;
use crate::error::Failure;
use crate::event::Recorder;
use crate::filter::Filter;
use crate::host::Host;
use crate::http::MAX_HEAD_BYTES;
use crate::http2::frames::{
    CONTINUATION, DATA, END_HEADERS, END_STREAM, Field, Frame, FrameReader, HEADERS, PADDED, PRIORITY,
    RST_STREAM, SETTINGS,
};
use crate::http2::{PREFACE, Requests, Streams};
use crate::{Policy, Rule, Secret, placeholder};

const HOST: &str = "good.example";
const SECRET: &str = "the value";
const ODD_FIELDS: [(&str, &str); 10] = [
    (":authority", "bad.example"),
    ("host", "bad.example"),
    ("Host", "good.example@bad.example"),
    (":path", "https://bad.example/"),
    (":method", "GET / HTTP/1.1"),
    ("a", "b\r\nhost: bad.example"),
    ("a: b\r\nhost", "bad.example"),
    ("transfer-encoding", "chunked"),
    ("content-length", "3"),
    ("cookie", "a=b"),
];

/// Filters frames that are cut anywhere, and reads the result as a server would.
pub fn http2_requests(data: &[u8]) {
    let mut input = Input::new(data);
    let mut bytes = Vec::new();
    let mut encoder = loona_hpack::Encoder::new();
    let mut stream = 1;
    input.repeat(8, |input| {
        let flags = input.pick(&[0, END_STREAM]);
        match input.pick(&[HEADERS, HEADERS, HEADERS, DATA, RST_STREAM, SETTINGS]) {
            HEADERS => {
                stream += input.pick(&[2, 2, 2, 0]);
                let fields = fields(input);
                let block = encoder.encode(fields.iter().map(|(name, value)| (&name[..], &value[..])));
                write_block(input, flags, stream, &block, &mut bytes);
            }
            kind => Frame { kind, flags, stream, payload: input.bytes(6) }.write(&mut bytes),
        }
    });
    if input.one_in(4) {
        input.damage(&mut bytes);
    }
    let output = filter(&[PREFACE, &bytes].concat(), input.pick(&[1, 7, 1 << 20]));

    let mut output = output.strip_prefix(PREFACE).unwrap_or_default();
    let mut reader = FrameReader::default();
    while let Some(frame) = reader.next(&mut output).unwrap() {
        if frame.is_header_block() {
            check(&reader.decode(&frame).unwrap());
        }
    }
}

fn fields(input: &mut Input) -> Vec<Field> {
    let key = placeholder("KEY");
    let long = "~".repeat(input.pick(&[1, 1, 1, 20_000]));
    let method = input.pick(&["GET", "POST", "TRACE", "CONNECT"]);
    let mut fields =
        vec![(":method", method), (":scheme", "https"), (":authority", HOST), (":path", "/?\"<>")];
    fields.extend([("authorization", key.as_str()), ("long", &long)]);
    if input.one_in(4) {
        fields.remove(input.below(4) as usize);
    }
    if input.one_in(3) {
        fields.push(input.pick(&ODD_FIELDS));
    }
    fields.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn write_block(input: &mut Input, flags: u8, stream: u32, block: &[u8], bytes: &mut Vec<u8>) {
    let (first, rest) = block.split_at(input.below(block.len().min(64) as u64) as usize);
    let payload = [&[2, 0, 0, 0, 0, 9], first, &[0, 0]].concat();
    Frame { kind: HEADERS, flags: flags | PADDED | PRIORITY, stream, payload }.write(bytes);
    Frame { kind: CONTINUATION, flags: END_HEADERS, stream, payload: rest.into() }.write(bytes);
}

/// What the server gets until the connection is refused.
fn filter(bytes: &[u8], step: usize) -> Vec<u8> {
    let rule = Rule::allowing(&format!("{HOST}:443")).unwrap();
    let mut policy = Policy::default();
    policy.allow(rule.clone(), true);
    let host = Host::parse(HOST).unwrap();
    let allowed = AllowedConnection {
        decision: policy.check(&host, 443).unwrap(),
        policy: &watch::Sender::new(Arc::new(policy)),
        all_secrets: &[Secret::new("KEY", SECRET.into(), vec![rule]).unwrap()],
        recorder: &Recorder::new(Arc::new(|_| {})),
        host,
        port: 443,
        address: None,
    };
    let streams = Streams::default();
    let mut requests = Requests::new(&allowed, &streams);
    let mut output = Vec::new();
    let push = |mut piece: &[u8]| {
        while !piece.is_empty() {
            let mut part = Vec::new();
            requests.push(&mut piece, &mut part)?;
            assert!(part.len() < 4 * MAX_HEAD_BYTES);
            output.append(&mut part);
        }
        Ok::<_, Failure>(())
    };
    if let Err(failure) = bytes.chunks(step).try_for_each(push) {
        assert_printable(&failure);
        reached("refused request");
    }
    output
}

fn check(fields: &[Field]) {
    let has = |name: &str, value: &str| fields.contains(&(name.into(), value.into()));
    for (name, value) in fields {
        assert!(
            !name.iter().chain(value).any(|byte| b"\r\n\0".contains(byte)) && name != b"transfer-encoding"
        );
        if name == b":authority" || name.eq_ignore_ascii_case(b"host") {
            assert!(value.to_ascii_lowercase().starts_with(HOST.as_bytes()) && !value.contains(&b'@'));
        }
    }
    if has("authorization", SECRET) {
        assert!(!has(":method", "TRACE") && !has(":method", "CONNECT"));
        reached("request with a secret");
    }
    if fields.iter().any(|(_, value)| value.len() > 16 << 10) {
        reached("continued block");
    }
}

#[test]
fn headers_that_repeat_an_entry_of_the_table_are_expanded_a_few_at_a_time() {
    let long = "~".repeat(4000);
    let mut encoder = loona_hpack::Encoder::new();
    let mut bytes = PREFACE.to_vec();
    for _ in 0..1000 {
        let payload = encoder.encode([(&b"long"[..], long.as_bytes())]);
        Frame { kind: HEADERS, flags: END_HEADERS | END_STREAM, stream: 0, payload }.write(&mut bytes);
    }
    assert!(filter(&bytes, usize::MAX).len() > 100 * bytes.len());
}

#[test]
fn seeded() {
    let states = ["refused request", "request with a secret", "continued block"];
    thawbox_test_support::check_seeds(http2_requests, 2000, &states);
}
