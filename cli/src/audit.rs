//! `audit`: a sandbox's log, for people and for programs.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use clap::Args;
use serde_json::{Map, Value};
use thawbox_audit::json;
use thawbox_sandbox::{AuditVerdict, Host, Time};

use crate::args::Format;
use crate::filter::Filters;
use crate::listings;
use crate::stdio::print_line;

/// The details that say most, in the order in which they are shown. The others follow by name.
const FOREMOST: [&str; 13] = [
    "alert",
    "op",
    "direction",
    "method",
    "argv",
    "host",
    "port",
    "bucket",
    "key",
    "path",
    "to",
    "command",
    "exit_code",
];

const LOG_FILTERS: [&str; 9] =
    ["id", "name", "state", "reason", "tenant", "session", "user", "template", "image"];

#[derive(Args)]
pub struct AuditOptions {
    /// A sandbox's id or name, even if it is gone. Without one, the logs are listed
    id: Option<String>,
    #[command(flatten)]
    format: Format,
    #[arg(long, value_name = "KEY=VALUE", conflicts_with = "id", help = format!("List only the logs that match, by {}", LOG_FILTERS.join(", ")))]
    filter: Vec<String>,
    /// Only the records from this long ago or later, or the logs that have any
    #[arg(long, value_name = "TIME", conflicts_with_all = ["tail", "verify"])]
    since: Option<Time>,
    /// Only the records of this event, such as command or connection
    #[arg(long, requires = "id", conflicts_with = "verify")]
    event: Vec<String>,
    /// Only the records of what the network rules have blocked
    #[arg(long, requires = "id", conflicts_with = "verify")]
    blocked: bool,
    /// Go on printing records until the sandbox is gone
    #[arg(short, long, requires = "id")]
    follow: bool,
    /// Begin with the last N records
    #[arg(short = 'n', long, value_name = "N", requires = "id", conflicts_with = "verify")]
    tail: Option<u64>,
    /// Check that no record has been edited, removed or moved, and print the last one's hash
    #[arg(long, requires = "id", conflicts_with = "follow")]
    verify: bool,
}

pub async fn audit(
    host: &Host,
    AuditOptions { id, format, filter, since, event, blocked, follow, tail, verify }: AuditOptions,
) -> anyhow::Result<()> {
    let since =
        since.map(|Time(age)| SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH));
    let Some(id) = id else { return list(host, &filter, since, format) };
    if verify {
        let AuditVerdict { records, hash, .. } = host.verify_audit(&id).await?;
        return Ok(print_line(&if format.json {
            json::to_line(&serde_json::json!({ "records": records, "hash": hash }))
        } else {
            format!("{records} records are whole and in order; the last has the hash {hash}")
        })?);
    }
    let mut log = host.audit(&id)?;
    if let Some(count) = tail {
        log.seek_to_last(count)?;
    }
    if let Some(time) = since {
        log.seek_to_time(time)?;
    }
    let is_wanted = |line: &str| {
        let record: Value = serde_json::from_str(line).unwrap_or_default();
        (event.is_empty() || event.iter().any(|event| record["event"] == **event))
            && (!blocked || record["allowed"] == false)
    };
    while let Some(line) = if follow { log.follow().await? } else { log.next_line()? } {
        if (blocked || !event.is_empty()) && !is_wanted(&line) {
            continue;
        }
        print_line(&if format.json {
            line
        } else {
            readable(&line).unwrap_or_else(|| format!("not a record: {line}"))
        })?;
    }
    Ok(())
}

fn list(host: &Host, filter: &[String], since: Option<SystemTime>, format: Format) -> anyhow::Result<()> {
    let filters = Filters::parse(filter, &LOG_FILTERS)?;
    let since = since.map(|time| humantime::format_rfc3339_millis(time).to_string());
    let mut logs = host.audit_logs()?;
    logs.retain(|log| filters.passes(log) && (log.stopped.is_none() || log.stopped >= since));
    listings::audit_logs(&logs, format)
}

/// One line, in which every text that has more than plain characters is quoted.
fn readable(line: &str) -> Option<String> {
    let mut record: Map<String, Value> = serde_json::from_str(line).ok()?;
    let [seq, time, source, event, _] =
        ["seq", "time", "source", "event", "hash"].map(|key| record.remove(key));
    let [seq, time, source, event] = [seq?, time?, source?, event?].map(|value| shown(&value));
    let mut text = format!("{seq:>4} {time} {source:<10} {event:<11}");
    let foremost: Vec<_> = FOREMOST.into_iter().filter_map(|key| record.remove_entry(key)).collect();
    for (key, value) in foremost.into_iter().chain(record) {
        write!(text, " {}={}", shown(&key.into()), shown(&value)).ok()?;
    }
    Some(text.trim_end().into())
}

fn shown(value: &Value) -> String {
    let is_plain = |text: &&str| {
        !text.is_empty() && text.chars().all(|next| next.is_alphanumeric() || "/._-:~*@+".contains(next))
    };
    value.as_str().filter(is_plain).map_or_else(|| json::to_line(value), str::to_owned)
}
