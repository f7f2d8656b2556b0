//! `--filter`, for the listings of sandboxes and of audit logs.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::Serialize;
use serde_json::{Value, json};

/// An item passes if for each key it has one of the values.
pub struct Filters(BTreeMap<String, Vec<String>>);

impl Filters {
    /// Each of `conditions` is `KEY=VALUE`, with one of `keys`. Among those, `metadata.KEY` stands for any such key.
    pub fn parse(conditions: &[String], keys: &[&str]) -> anyhow::Result<Self> {
        let mut filters = BTreeMap::<_, Vec<_>>::new();
        for condition in conditions {
            let (key, value) = condition
                .split_once('=')
                .with_context(|| format!("--filter {condition:?} has no value: write KEY=VALUE"))?;
            let form = if key.starts_with("metadata.") { "metadata.KEY" } else { key };
            ensure!(keys.contains(&form), "cannot filter by {key:?}: use one of {}", keys.join(", "));
            filters.entry(key.to_owned()).or_default().push(value.to_owned());
        }
        Ok(Self(filters))
    }

    /// Keys are those of the item's JSON.
    pub fn passes(&self, item: &impl Serialize) -> bool {
        let item = json!(item);
        self.0.iter().all(|(key, values)| values.iter().any(|wanted| has(&item, key, wanted)))
    }
}

fn has(item: &Value, key: &str, wanted: &str) -> bool {
    let text = item[key].as_str();
    match key {
        "id" => text.is_some_and(|id| id.starts_with(wanted)),
        "reason" => text.is_some_and(|reason| reason.contains(wanted)),
        "tenant" => text.unwrap_or("default") == wanted,
        "port" => {
            let ports = item["ports"].as_array().into_iter().flatten().filter_map(Value::as_str);
            ports.flat_map(|port| port.rsplit(':').take(2)).any(|number| number == wanted)
        }
        _ => match key.strip_prefix("metadata.") {
            Some(label) => item["metadata"][label] == wanted,
            None => text.unwrap_or_default() == wanted,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_must_match_with_any_of_its_values() {
        let item = json!({ "id": "abc", "user": "u1", "ports": ["127.0.0.1:8080:80"], "metadata": { "a.b": "c=d" } });
        let keys = ["id", "user", "tenant", "port", "metadata.KEY"];
        let parse = |line: &str| Filters::parse(&Vec::from_iter(line.split(' ').map(String::from)), &keys);
        for line in ["id=ab tenant=default", "user=u2 user=u1", "port=80", "port=8080 metadata.a.b=c=d"] {
            assert!(parse(line).unwrap().passes(&item), "{line}");
        }
        for line in ["id=b", "user=u1 tenant=red", "port=808", "port=127.0.0.1", "metadata.a=c"] {
            assert!(!parse(line).unwrap().passes(&item), "{line}");
        }
        assert!(parse("colour=red").is_err() && parse("user").is_err());
    }
}
