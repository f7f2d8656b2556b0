//! Writes all the JSON that leaves thawbox. It cannot act on a terminal, and a string in it cannot end or
//! reorder a line.

use std::fmt::Write;

use serde::Serialize;
use thawbox_protocol::text::needs_escape;

/// JSON on one line, without a line break at its end.
///
/// # Panics
///
/// If `value` has no JSON form. A [`serde_json::Value`] always has one.
pub fn to_line(value: &impl Serialize) -> String {
    escape(&serde_json::to_string(value).expect("plain data always encodes"))
}

/// Indented JSON.
pub fn to_pretty(value: &impl Serialize) -> serde_json::Result<String> {
    // The encoder escapes the line breaks in strings, so the ones that are left are its own.
    Ok(Vec::from_iter(serde_json::to_string_pretty(value)?.split('\n').map(escape)).join("\n"))
}

/// Writes the control characters, line separators and bidirectional marks in one line of JSON as `\u` escapes.
pub fn escape(line: &str) -> String {
    if line.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return line.into();
    }
    let mut escaped = String::with_capacity(line.len());
    for character in line.chars() {
        if needs_escape(character) {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(escaped, "\\u{unit:04x}");
            }
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn control_and_bidirectional_characters_are_escaped_and_read_back() {
        let marks = "\u{61c}\u{200e}\u{200f}\u{2028}\u{2029}\u{202a}\u{202e}\u{2066}\u{2069}";
        let text: String = ('\0'..' ').chain('\x7f'..='\u{9f}').chain(marks.chars()).chain(['é']).collect();
        let value = json!({ &text: [&text] });
        for (written, lines) in [(to_line(&value), 1), (to_pretty(&value).unwrap(), 5)] {
            assert!(written.chars().all(|next| matches!(next, ' '..='~' | 'é' | '\n')), "{written:?}");
            assert_eq!((written.lines().count(), written.matches('é').count()), (lines, 2));
            assert_eq!(serde_json::from_str::<Value>(&written).unwrap(), value);
        }
    }
}
