//! The rules on what a sandbox may reach, as users write them.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// A rule is `NAME:PORT`, `*.SUFFIX:PORT`, `ADDRESS:PORT`, `CIDR:PORT`, or `*` for the public internet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Egress {
    /// What may be reached.
    #[serde(deserialize_with = "one_or_many")]
    pub allow: Vec<Allow>,
    /// Exceptions. One wins unless an allowing rule is more specific, and it may leave out the port.
    #[serde(deserialize_with = "one_or_many")]
    pub deny: Vec<String>,
    /// What is given up of all that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub narrow: Option<Narrow>,
}

/// Rules that can only take away, as a server's client gives them. They may leave out the port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Narrow {
    /// What is given up. `*` is everything, and a range is also about the names that resolve into it.
    pub deny: Vec<String>,
    /// What is kept even so, however specific the rule that denies it is.
    pub except: Vec<String>,
}

/// A rule that allows. In a file it is the rule alone, or a map of these fields.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Allow {
    /// The rule.
    pub host: String,
    /// Whether TLS ends on the host, so that its requests can be seen.
    pub inspect: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    host: String,
    #[serde(default)]
    inspect: bool,
}

impl Egress {
    /// The rules of both. If both have [`Self::narrow`], that of `more` stands.
    pub fn and(self, more: Self) -> Self {
        let narrow = more.narrow.or(self.narrow);
        Self { allow: [self.allow, more.allow].concat(), deny: [self.deny, more.deny].concat(), narrow }
    }
}

impl Allow {
    /// The rule is checked when it is used.
    pub fn new(host: impl Into<String>, inspect: bool) -> Self {
        Self { host: host.into(), inspect }
    }
}

impl<'de> Deserialize<'de> for Allow {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Allow;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a rule such as \"example.com:443\", or a map of host and inspect")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Allow, E> {
                Ok(Allow::new(text, false))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Allow, A::Error> {
                Fields::deserialize(MapAccessDeserializer::new(map))
                    .map(|rule| Allow::new(rule.host, rule.inspect))
            }
        }
        input.deserialize_any(Either)
    }
}

/// A list, or the text of its only entry.
pub(super) fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    struct Either<T>(Vec<T>);
    impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
        type Value = Vec<T>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a rule, or a list of them")
        }

        fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
            Ok(self.0)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            T::deserialize(de::value::StrDeserializer::new(text)).map(|only| vec![only])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(list))
        }
    }
    input.deserialize_any(Either(Vec::new()))
}
