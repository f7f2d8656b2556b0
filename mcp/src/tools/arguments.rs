//! The arguments of a call. Every complaint names the argument that it is about.

use rmcp::model::{JsonObject, Tool};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Error;

pub struct Arguments(JsonObject);

impl Arguments {
    /// Refuses any that `tool` does not have, since to ignore one would do something else than was meant.
    pub fn new(tool: &Tool, given: JsonObject) -> Result<Self, Error> {
        let properties = tool.input_schema.get("properties").and_then(Value::as_object);
        let known: Vec<_> = properties.into_iter().flat_map(JsonObject::keys).collect();
        match given.keys().find(|name| !known.contains(name)) {
            Some(name) => Err(bad(name, format!("{} takes only {known:?}", tool.name))),
            None => Ok(Self(given)),
        }
    }

    /// Null counts as left out.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Error> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default()).map_err(|cause| bad(name, cause))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Error> {
        self.optional(name)?.ok_or_else(|| bad(name, "it is required"))
    }

    /// Required text that is not empty.
    pub fn text(&mut self, name: &str) -> Result<String, Error> {
        Some(self.required::<String>(name)?)
            .filter(|text| !text.is_empty())
            .ok_or_else(|| bad(name, "it is empty"))
    }

    /// An optional whole number from 1 up.
    pub fn count(&mut self, name: &str) -> Result<Option<u64>, Error> {
        match self.optional(name)? {
            Some(0) => Err(bad(name, "it must be at least 1")),
            count => Ok(count),
        }
    }
}

pub fn bad(name: &str, fault: impl ToString) -> Error {
    Error::Argument(name.into(), fault.to_string())
}
