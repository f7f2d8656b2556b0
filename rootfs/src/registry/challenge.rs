//! Reads `WWW-Authenticate` headers.

/// How a registry wants its clients to sign in.
#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String>, scope: Option<String> },
}

impl Challenge {
    /// Prefers a token to sending the password with every request.
    pub fn best<'a>(headers: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut scheme = String::new();
        let mut basic = false;
        let mut realm = None;
        let mut service = None;
        let mut scope = None;
        for item in headers.flat_map(items) {
            let (before, value) =
                item.split_once('=').map_or((&*item, None), |(key, value)| (key, Some(value)));
            let mut words = before.split_whitespace().map(str::to_ascii_lowercase);
            let key = value.and_then(|_| words.next_back());
            scheme = words.next().unwrap_or(scheme);
            let value = value.map(|value| value.trim().to_owned());
            match (&*scheme, key.as_deref()) {
                ("basic", _) => basic = true,
                ("bearer", Some("realm")) => realm = value,
                ("bearer", Some("service")) => service = value,
                ("bearer", Some("scope")) => scope = value,
                _ => {}
            }
        }
        realm.map(|realm| Self::Bearer { realm, service, scope }).or(basic.then_some(Self::Basic))
    }
}

/// Splits at the commas outside quotes, and takes the quoting off. Each item is `[SCHEME] [KEY=VALUE]`.
fn items(header: &str) -> Vec<String> {
    let mut items = Vec::new();
    let mut item = String::new();
    let mut quoted = false;
    let mut characters = header.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => quoted = !quoted,
            '\\' if quoted => item.extend(characters.next()),
            ',' if !quoted => items.push(std::mem::take(&mut item)),
            _ => item.push(character),
        }
    }
    items.push(item);
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_may_share_a_header_and_hold_commas() {
        let best = |header| Challenge::best([header].into_iter());
        assert_eq!(
            best(
                r#"Basic realm="no", bearer scope="a:pull,realm=no", Realm = "https://a/t?b=\"c",service=d"#
            ),
            Some(Challenge::Bearer {
                realm: "https://a/t?b=\"c".into(),
                service: Some("d".into()),
                scope: Some("a:pull,realm=no".into())
            })
        );
        assert_eq!(best("Negotiate, Basic"), Some(Challenge::Basic));
        assert_eq!(best("Digest realm=a, Bearer service=b"), None);
    }
}
