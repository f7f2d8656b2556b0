//! The arguments of a tool call. Every error names the argument that it is about.

use rmcp::model::{JsonObject, Tool};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Error;

pub struct Arguments(JsonObject);

impl Arguments {
    /// Refuses arguments that `tool` does not have, since ignoring one would do something that the caller did not
    /// mean.
    pub fn new(tool: &Tool, given: JsonObject) -> Result<Self, Error> {
        let properties = tool.input_schema.get("properties").and_then(Value::as_object);
        let known: Vec<_> = properties.into_iter().flat_map(JsonObject::keys).collect();
        match given.keys().find(|name| !known.contains(name)) {
            Some(name) => Err(invalid_argument(name, format!("{} takes only {known:?}", tool.name))),
            None => Ok(Self(given)),
        }
    }

    /// Null counts as left out.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Error> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default())
            .map_err(|cause| invalid_argument(name, cause))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Error> {
        self.optional(name)?.ok_or_else(|| invalid_argument(name, "it is required"))
    }

    /// Required text that is not empty.
    pub fn text(&mut self, name: &str) -> Result<String, Error> {
        let text: String = self.required(name)?;
        if text.is_empty() { Err(invalid_argument(name, "it is empty")) } else { Ok(text) }
    }

    /// An optional whole number from 1 up.
    pub fn count(&mut self, name: &str) -> Result<Option<u64>, Error> {
        match self.optional(name)? {
            Some(0) => Err(invalid_argument(name, "it must be at least 1")),
            count => Ok(count),
        }
    }
}

pub fn invalid_argument(name: &str, problem: impl ToString) -> Error {
    Error::Argument(name.into(), problem.to_string())
}
