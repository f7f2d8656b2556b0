//! The headers of a request into which secrets are put.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{HeaderMap, HeaderValue};
use thawbox_test_support::{Input, reached};

use crate::host::Host;
use crate::{Credentials, Rule, Secret, placeholder};

/// The first host's secret holds the placeholder of the second's, which must stay as it is.
const HOSTS: [&str; 2] = ["a.example", "b.example"];
const NAMES: [&str; 4] = ["x-key", "authorization", "proxy-authorization", "host"];

/// A request gets the secret of its own destination in the place of each placeholder, and nothing else changes.
pub fn secret_headers(data: &[u8]) {
    let mut input = Input::new(data);
    let variables = ["KEY", "KEY_2"];
    let placeholders = variables.map(placeholder);
    let values = [format!("<{}>", placeholders[1]), "<sécond>".to_owned()];
    let secrets = [0, 1].map(|index| {
        let destination = Rule::allowing(&format!("{}:443", HOSTS[index])).unwrap();
        Secret::new(variables[index], values[index].clone(), vec![destination]).unwrap()
    });
    let words = [&*placeholders[0], &placeholders[1], "thawbox-secret-", "KEY", "-placeholder", ":", "é"];
    let own = input.below(2) as usize;
    let port = input.pick(&[443, 443, 8443]);

    let mut headers = HeaderMap::new();
    let mut expected = HeaderMap::new();
    for _ in 0..input.below(5) {
        let name = input.pick(&NAMES);
        let text = input.text(5, &words);
        let is_encoded = input.one_in(3);
        let is_filled = port == 443 && name != "host" && !(is_encoded && name == "x-key");
        let filled = if is_filled { text.replace(&placeholders[own], &values[own]) } else { text.clone() };
        if is_encoded && filled != text {
            reached("secret in Basic credentials");
        }
        for (map, text) in [(&mut headers, text), (&mut expected, filled)] {
            let value = if is_encoded { format!("Basic {}", BASE64_STANDARD.encode(text)) } else { text };
            map.append(name, HeaderValue::from_bytes(value.as_bytes()).unwrap());
        }
    }
    let applied =
        Credentials::default().apply(&secrets, &Host::parse(HOSTS[own]).unwrap(), port, &mut headers);
    assert!(applied.is_ok());
    assert_eq!(headers, expected);
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(secret_headers, 5_000, &["secret in Basic credentials"]);
}
