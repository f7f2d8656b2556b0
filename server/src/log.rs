//! The server's own log: a line of JSON on stderr for each event.

use std::io::Write;
use std::time::SystemTime;

use serde_json::{Value, json};
use thawbox_sandbox::defuse;

/// Something ordinary.
pub fn info(event: &str, details: Value) {
    write("info", event, details);
}

/// Something that an operator may want to look into.
pub fn warn(event: &str, details: Value) {
    write("warn", event, details);
}

/// Something that has failed.
pub fn error(event: &str, details: Value) {
    write("error", event, details);
}

fn write(level: &str, event: &str, details: Value) {
    let time = humantime::format_rfc3339_millis(SystemTime::now());
    let mut line = format!(r#"{{"time":"{time}","level":"{level}","event":"{event}""#);
    for (key, value) in details.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        line += &format!(",{}:{value}", json!(key));
    }
    // There is nowhere left to report that this failed.
    let _ = std::io::stderr().write_all((defuse(&line) + "}\n").as_bytes());
}
