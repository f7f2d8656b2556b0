//! YAML and JSON as people write them, and their mistakes in plain words.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};
use serde_saphyr::{Error, MessageFormatter, UserMessageFormatter};

/// A message has the line of the mistake, but not its text, which may hold a secret.
pub(super) fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, String> {
    check_typography(text)?;
    let content: Option<T> = serde_saphyr::from_str(text)
        .map_err(|error| error.without_snippet().render_with_formatter(&PlainWords))?;
    Ok(content.unwrap_or_default())
}

/// To YAML, a word processor's quotes and spaces are letters, so `hide: [“.env”]` would hide nothing.
fn check_typography(text: &str) -> Result<(), String> {
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let Event::Scalar { value: word, style: ScalarStyle::Plain { .. }, .. } = event else { continue };
        let line = span.start.line();
        if word.starts_with(['“', '”', '„', '‘', '’', '‚']) {
            return Err(format!("line {line} has curly quotes: use straight ones"));
        }
        if word.contains('\u{a0}') {
            return Err(format!("line {line} has a no-break space: use a plain one, or quote the value"));
        }
    }
    Ok(())
}

struct PlainWords;

impl MessageFormatter for PlainWords {
    fn format_message<'a>(&self, error: &'a Error) -> Cow<'a, str> {
        Cow::Borrowed(match error {
            Error::Unexpected { expected: "mapping start", .. } => {
                "expected `key: value`, with a space after the colon,"
            }
            Error::Unexpected { expected: "sequence start", .. } => "expected a list such as [a, b]",
            Error::InvalidScalar { ty: "boolean", .. } => "expected true or false, without quotes,",
            Error::InvalidScalar { ty: "floating point", .. } => "expected a number, without quotes,",
            Error::InvalidScalar { ty: "u32" | "u64", .. } => "expected a whole number, without quotes,",
            Error::NullIntoString { .. } => "expected a value, in quotes if it is empty or a lone ~,",
            Error::UnknownAnchor { .. } => "a value that begins with * needs quotes",
            _ => return UserMessageFormatter.format_message(error),
        })
    }
}

/// A section whose entries are all commented out is null.
pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

/// A list of which each entry is a map, or the text that its flag takes.
pub(super) fn maps_or_flags<'de, D, T>(input: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + FromStr<Err = crate::Error>,
{
    or_empty(input).map(|entries: Vec<Entry<T>>| entries.into_iter().map(|entry| entry.0).collect())
}

struct Entry<T>(T);

impl<'de, T: Deserialize<'de> + FromStr<Err = crate::Error>> Deserialize<'de> for Entry<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Either(PhantomData)).map(Self)
    }
}

struct Either<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + FromStr<Err = crate::Error>> Visitor<'de> for Either<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map, or the text that the flag takes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, cause) in [
            ("memroy: 1g", "memroy"),
            ("memory: lots", "lots"),
            ("name: again", "duplicate"),
            ("accel: fast", "fast"),
            ("volumes: [{ source: ., target: /a, hide: [“.env”] }]", "curly quotes"),
            ("env: { A: ‘b’ }", "curly quotes"),
            ("memory: 1\u{a0}GiB", "no-break space"),
            ("cpus: \"2\"", "whole number"),
            ("sudo: maybe", "true or false"),
            ("limits: { cpu: half }", "a number"),
            ("env: [A=b]", "`key: value`"),
            ("volumes: .:/a", "a list"),
            ("volumes: [a]", "HOST:/GUEST"),
            ("volumes: [{ source: ., target: /a, readonly: true }]", "readonly"),
            ("volumes: [{ source: ~, target: /a }]", "lone ~"),
            ("network: { egress: { allow: [*.example.org] } }", "needs quotes"),
        ] {
            let error = parse::<Config>(&format!("name: a\n\n{text}\n")).unwrap_err();
            assert!(error.contains(cause) && error.contains("line 3"), "{text}: {error}");
        }
    }

    #[test]
    fn typography_is_kept_where_it_is_meant() {
        let config: Config = parse("# “a”\nenv: { A: \"“b”\u{a0}\", B: it’s }\n").unwrap();
        assert_eq!(config.env.into_values().collect::<Vec<_>>(), ["“b”\u{a0}", "it’s"]);
    }

    #[test]
    fn a_section_may_have_no_entries() {
        for text in [
            "# nothing yet\n",
            "env:\nvolumes:\n  # - .:/a\nnetwork:\nsecrets:\ns3:\nlimits:\naudit:\nalerts:\n",
            "network:\n  egress:\n  hosts:\n  ports:\n  roots:\ns3:\n  mounts:\n",
        ] {
            assert_eq!(parse::<Config>(text).unwrap(), Config::default(), "{text}");
        }
    }

    #[test]
    fn an_entry_may_be_written_as_its_flag() {
        let short = "volumes: [my data:/a:ro]\nsecrets: [KEY@a.test]\ns3: { mounts: [s3://b/007:/c] }";
        let long = "volumes: [{ source: my data, target: /a, read_only: yes }]\n\
            secrets: [{ env: KEY, hosts: a.test }]\ns3: { mounts: [{ bucket: b, prefix: 007, target: /c }] }";
        let config: Config = parse(short).unwrap();
        assert_eq!(config, parse(long).unwrap());
        assert_eq!(config, serde_json::from_str::<Config>(&serde_json::to_string(&config).unwrap()).unwrap());
    }
}
