//! One record, and its place in the chain.
//!
//! A line ends with `,"hash":"HEX"}`. That is the SHA-256 of the previous record's `HEX`, or for the first record
//! the sandbox's id, followed by all of the line that comes before that comma.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::json::to_line;

/// No record is longer, with its hash and its line break.
pub const MAX_LINE: u64 = 1 << 20;
/// What is wrong with a line that does not parse.
pub const NO_RECORD: &str = "is not a record";
const MAX_JSON: usize = MAX_LINE as usize - 128;
const HASH_KEY: &str = r#","hash":""#;

/// Who reported an event, which says how far it can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// The supervisor saw it.
    Supervisor,
    /// The monitor reported it. It is true unless the guest has taken the monitor over.
    Monitor,
    /// The guest reported it, and its root can lie.
    Guest,
}

/// A line of a log.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// Its number, from 1.
    pub seq: u64,
    /// When it was recorded, as RFC 3339 writes it.
    pub time: String,
    /// Who reported it.
    pub source: Source,
    /// What happened.
    pub event: String,
    /// The details. Their text may hold anything.
    #[serde(flatten)]
    pub details: Map<String, Value>,
    /// Its link in the chain.
    #[serde(skip_serializing)]
    pub hash: String,
}

/// The end of a chain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// The number of the last record.
    pub seq: u64,
    /// Its hash.
    pub hash: String,
}

impl Head {
    /// The head of an empty log.
    pub(crate) fn new(id: &str) -> Self {
        Self { seq: 0, hash: id.into() }
    }

    /// Returns the line, with its line break, for the next record.
    pub(crate) fn append(&mut self, source: Source, event: &str, details: Map<String, Value>) -> String {
        let time = humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string();
        let mut record =
            Record { seq: self.seq + 1, time, source, event: event.into(), details, hash: String::new() };
        let mut omitted = Vec::new();
        let json = loop {
            let json = to_line(&record);
            if json.len() <= MAX_JSON {
                break json;
            }
            // A longer line would end the chain for whoever verifies it.
            let longest =
                record.details.keys().max_by_key(|key| to_line(&record.details[*key]).len()).cloned();
            if let Some(key) = longest {
                record.details.remove(&key);
                omitted.push(key);
            }
            record.details.insert("omitted".into(), omitted.clone().into());
        };
        let body = &json[..json.len() - 1];
        *self = Self { seq: record.seq, hash: self.link(body) };
        format!("{body}{HASH_KEY}{}\"}}\n", self.hash)
    }

    /// Advances the head to `line` if that is the next record, and otherwise says what is wrong with it.
    pub(crate) fn advance(&mut self, line: &str) -> Result<Record, String> {
        let record: Record = serde_json::from_str(line).or(Err(NO_RECORD))?;
        if record.seq != self.seq + 1 {
            return Err(format!("holds record {}: records were removed, added or reordered", record.seq));
        }
        let body = line.strip_suffix(&format!("{HASH_KEY}{}\"}}", record.hash));
        if body.is_none_or(|body| self.link(body) != record.hash) {
            return Err("does not match its hash: it was edited, or is from another log".into());
        }
        *self = Self { seq: record.seq, hash: record.hash.clone() };
        Ok(record)
    }

    fn link(&self, body: &str) -> String {
        hex::encode(Sha256::new().chain_update(&self.hash).chain_update(body).finalize())
    }
}
