//! Fuzz harnesses for the names of images, and for how a registry asks its clients to sign in. No registry is asked.

use thawbox_test_support::{Input, reached};
use ureq::http::Uri;

use crate::oci::Reference;
use crate::registry::Challenge;

const PLAIN: [&str; 8] = ["a", "a", "b.c", "/", "/", ":1", "localhost", "docker.io/"];
const ODD: [&str; 16] =
    ["A", ".", "..", "_", "-", ":", "@", "[::1]", "index.", "?", "#", "%2f", "\\", " ", "\n", "é"];
const VALUES: [&str; 9] = ["a", " ", ",", "=", "\"", "\\", "realm=", "Basic ", "é"];

/// A name that is accepted leads to its own registry and repository, and to no other URL.
pub fn references(data: &[u8]) {
    let mut input = Input::new(data);
    let mut text = name(&mut input);
    if input.one_in(4) {
        text += &format!("@sha256:{}", "0".repeat(64));
    }
    let Some(reference) = Reference::parse(&text) else { return reached("refused reference") };
    let mirrored = reference.moved_to(&name(&mut input)).inspect(|_| reached("mirrored reference"));
    for reference in [reference].into_iter().chain(mirrored) {
        let path = format!("/v2/{}/manifests/{}", reference.repository, reference.version());
        let uri: Uri = format!("https://{}{path}", reference.authority()).parse().unwrap();
        assert_eq!(uri.authority().map(|authority| authority.as_str()), Some(reference.authority()));
        assert!(!reference.authority().contains('@') && uri.path() == path, "{text:?}");
        assert!(path.split('/').skip(1).all(|segment| !["", ".", ".."].contains(&segment)), "{text:?}");
    }
}

fn name(input: &mut Input) -> String {
    input.several(7, |input| if input.one_in(6) { input.pick(&ODD) } else { input.pick(&PLAIN) }).concat()
}

/// A quoted value comes through whole, and never passes for another parameter or another scheme.
pub fn challenges(data: &[u8]) {
    let mut input = Input::new(data);
    let [realm, service, scope, other] = [(); 4].map(|()| input.text(5, &VALUES).trim().to_owned());
    let quoted = |value: &str| format!("\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""));
    let mut parameters = [("Realm", &realm), ("service", &service), ("scope", &scope), ("error", &other)]
        .map(|(key, value)| format!("{key}{}{}", input.pick(&["=", " = "]), quoted(value)));
    parameters.rotate_left(input.below(4) as usize);
    let mut headers = vec![format!("Bearer {}", parameters.join(input.pick(&[",", ", "])))];
    let rival = format!("{} realm={}", input.pick(&["Basic", "Digest"]), quoted(&other));
    headers.insert(input.below(2) as usize, rival);
    if input.any() {
        headers = vec![headers.join(", ")];
    }
    let expected = Challenge::Bearer { realm, service: Some(service), scope: Some(scope) };
    assert_eq!(Challenge::best(headers.iter().map(String::as_str)), Some(expected), "{headers:?}");

    let mut damaged = headers.concat().into_bytes();
    input.damage(&mut damaged);
    if Challenge::best([&*String::from_utf8_lossy(&damaged)].into_iter()).is_none() {
        reached("unusable challenge");
    }
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(references, 10_000, &["refused reference", "mirrored reference"]);
    thawbox_test_support::check_seeds(challenges, 5_000, &["unusable challenge"]);
}
