//! How an [`Error`] crosses from one process to another.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Error;

/// An error as it is sent. A receiver that does not know its variant still has the message.
#[derive(Debug, Serialize, Deserialize)]
pub struct WireError {
    message: String,
    json: String,
}

impl From<&Error> for WireError {
    fn from(error: &Error) -> Self {
        Self { message: error.to_string(), json: serde_json::to_string(error).unwrap_or_default() }
    }
}

impl From<WireError> for Error {
    fn from(WireError { message, json }: WireError) -> Self {
        serde_json::from_str(&json).unwrap_or(Self::Supervisor(message))
    }
}

/// A string literal of the sender's. There are few of those, so each is leaked once.
pub(super) mod literal {
    use std::collections::BTreeSet;
    use std::sync::Mutex;

    use super::*;

    pub fn serialize<S: Serializer>(text: &&str, output: S) -> Result<S::Ok, S::Error> {
        text.serialize(output)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<&'static str, D::Error> {
        static KNOWN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let text = String::deserialize(input)?;
        let mut known = thawbox_protocol::lock(&KNOWN);
        let literal = known.get(text.as_str()).copied().unwrap_or_else(|| text.leak());
        known.insert(literal);
        Ok(literal)
    }
}

/// Its errno if it has one, and otherwise its message.
pub(super) mod io_error {
    use std::io;

    use super::*;

    pub fn serialize<S: Serializer>(error: &io::Error, output: S) -> Result<S::Ok, S::Error> {
        (error.raw_os_error(), error.to_string()).serialize(output)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<io::Error, D::Error> {
        let (errno, message) = <(Option<i32>, String)>::deserialize(input)?;
        Ok(errno.map_or_else(|| io::Error::other(message), io::Error::from_raw_os_error))
    }
}

/// Any error, as its message.
pub(super) mod message {
    use super::*;

    type Boxed = Box<dyn std::error::Error + Send + Sync>;

    pub fn serialize<S: Serializer>(error: &Boxed, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(error)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Boxed, D::Error> {
        String::deserialize(input).map(Boxed::from)
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::mem::discriminant;

    use super::*;

    #[test]
    fn an_error_keeps_its_variant_and_its_message() {
        for sent in [
            Error::NameTaken("sandbox", "web".into()),
            Error::Paused("0123456789ab".into()),
            Error::NotFlushed("a.txt".into()),
            Error::Unaudited("the disk is full".into()),
            Error::Listen(([127, 0, 0, 1], 80).into(), io::Error::from_raw_os_error(98)),
            Error::System("count", io::Error::other("too many")),
            crate::error::protocol_error("guest"),
        ] {
            let received = Error::from(WireError::from(&sent));
            assert_eq!(
                (discriminant(&received), received.to_string()),
                (discriminant(&sent), sent.to_string())
            );
        }
    }

    #[test]
    fn an_error_of_a_later_release_keeps_its_message() {
        let error = Error::from(WireError { message: "new".into(), json: r#"{"Newer":1}"#.into() });
        assert!(matches!(error, Error::Supervisor(message) if message == "new"));
    }
}
