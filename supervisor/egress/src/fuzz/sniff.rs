//! The first bytes of a connection.

use thawbox_test_support::{Input, reached};

use crate::sniff::{ClientHello, MAX_SNIFF_BYTES, NeedMore, Protocol, classify};

const METHODS: [&str; 5] = ["GET", "get", "M-SEARCH", "PRI", "CONNECT"];
const TARGETS: [&str; 5] = ["/", "*", "http://other.example/", "/\x01", "other.example:443"];
const SPACES: [&str; 3] = [" ", "\t", "  "];

/// Classifies first bytes that are cut anywhere. None that name a host may pass for another protocol.
pub fn first_bytes(data: &[u8]) {
    let mut input = Input::new(data);
    let is_tls = input.any();
    let name = input.text(3, &["a", "b."]) + "example";
    let mut bytes = if is_tls { client_hello(&name, &mut input) } else { request(&mut input) };
    let is_intact: bool = input.any();
    if !is_intact {
        input.damage(&mut bytes);
    }
    let whole = classify(&bytes);
    let start = classify(&bytes[..input.below(bytes.len() as u64 + 1) as usize]);
    if is_intact {
        assert!(start != Ok(Protocol::Other) && whole != Ok(Protocol::Other), "{}", bytes.escape_ascii());
        assert!(
            if is_tls {
                whole == Ok(Protocol::Tls(ClientHello { server_name: Some(name), protocols: Vec::new() }))
            } else {
                whole.is_ok()
            },
            "{whole:?}"
        );
    }
    if bytes.starts_with(&[0x16, 3]) {
        assert!(matches!(
            whole,
            Ok(Protocol::Tls(_) | Protocol::Unparseable(_)) | Err(NeedMore::ClientHello)
        ));
    }
    match (start, &whole) {
        (start @ Ok(Protocol::Other | Protocol::Tls(_)), _) => {
            assert_eq!(start, whole, "the verdict has changed")
        }
        (_, Ok(Protocol::Tls(_))) => reached("TLS ClientHello"),
        (_, Ok(Protocol::Http)) => reached("HTTP request"),
        (_, Ok(Protocol::Unparseable(_))) => reached("unparseable start"),
        _ => {}
    }
    if whole.is_err() && input.one_in(64) {
        bytes.resize(MAX_SNIFF_BYTES, input.any());
        assert!(classify(&bytes).is_ok(), "more is held back than the limit");
        reached("longest start");
    }
}

fn request(input: &mut Input) -> Vec<u8> {
    let lead = input.text(2, &["\r\n", "\n"]);
    let line =
        [&METHODS[..], &SPACES, &TARGETS, &SPACES, &["HTTP/1.1", "http/1.0", "HTTP/2.0"], &["\r\n", "\n"]];
    [&lead, &line.map(|choices| input.pick(choices)).concat(), "Host: other.example\r\n\r\n"].concat().into()
}

/// A ClientHello, as in section 4.1.2 of RFC 8446, in records of any size.
fn client_hello(name: &str, input: &mut Input) -> Vec<u8> {
    let sized = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let server_name = sized(&sized(&[&[0][..], &sized(name.as_bytes())].concat()));
    let signatures = sized(&sized(&[4, 3]));
    let unknown = sized(&input.bytes(8));
    let extensions = [&[0, 0][..], &server_name, &[0, 13], &signatures, &[0xfa, 0xfa], &unknown].concat();
    let hello = [&[3, 3][..], &[7; 32], &[0], &sized(&[0xc0, 0x2b]), &[1, 0], &sized(&extensions)].concat();
    let handshake = [&[1, 0][..], &sized(&hello)].concat();
    let records = handshake.chunks(input.pick(&[512, 512, 40, 5]));
    records.flat_map(|record| [&[0x16, 3, 1][..], &sized(record)].concat()).collect()
}

#[test]
fn seeded() {
    let states = ["TLS ClientHello", "HTTP request", "unparseable start", "longest start"];
    thawbox_test_support::check_seeds(first_bytes, 20_000, &states);
}
