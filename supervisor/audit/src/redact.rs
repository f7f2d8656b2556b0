//! Keeps secrets out of a log: those that it has been told, and whatever looks like one.

use std::cmp::Reverse;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

const REDACTED: &str = "[redacted]";
/// A shorter value would be found in all sorts of text.
const MIN_SECRET: usize = 4;
const MAX_SECRETS: usize = 256;
/// The same for a value that only the name of its variable marks as a secret.
const MIN_INFERRED: usize = 8;
/// Only this much of such a value is remembered. No record holds a longer text, so the rest cannot appear after it.
const MAX_INFERRED: usize = 64 << 10;
const SECRET_NAME_SUFFIXES: [&str; 7] =
    ["secret", "token", "password", "passwd", "credentials", "key", "apikey"];
/// Text with none of these matches no pattern, so most sandboxes never compile the regular expression.
const HINTS: [&str; 14] = [
    "credentials",
    "secret",
    "token",
    "passw",
    "key",
    "://",
    "bearer",
    "basic",
    "sk-",
    "ghp_",
    "gho_",
    "ghs_",
    "_pat_",
    "xox",
];

/// Patterns of secrets. Each has one capture group, which is the text to keep.
static PATTERNS: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r#"(://[^/\s:@]*:)[^/\s@]+@"#,
        r#"(?i:\b(authorization["']?: *["']?(?:bearer|basic|token) |bearer )[\w.~+/=-]{8,})"#,
        r#"(?i:((?:secret|token|password|passwd|api[_-]?key|access[_-]?key)["']?(?:=|: ?)["']?)[^\s"'&;|<>()`$]{4,})"#,
        r#"(?i:(--(?:\w+-)*(?:secret|token|password|passwd|credentials|key)[= ]["']?)[^\s"'&;|<>()`$]{4,})"#,
        r#"\b(sk-|gh[pos]_|github_pat_|xox[abp]-)[\w-]{16,}"#,
        r#"(-----BEGIN [A-Z ]*PRIVATE KEY-----)[A-Za-z0-9+/=\s]+"#,
    ];
    Regex::new(&patterns.join("|")).expect("the patterns are valid")
});

/// The secrets of one sandbox.
#[derive(Default)]
pub struct Redactor {
    /// The oldest first.
    known: Vec<String>,
    /// How many of the first entries are configured secrets, which are never evicted.
    configured: usize,
}

impl Redactor {
    /// One that hides `secrets`.
    pub fn new(secrets: impl IntoIterator<Item = String>) -> Self {
        let known: Vec<_> = secrets.into_iter().filter(|secret| secret.len() >= MIN_SECRET).collect();
        Self { configured: known.len(), known }
    }

    /// Hides `value` from now on, if the variable `name` seems to hold a secret.
    pub fn observe_variable(&mut self, name: &str, value: &str) {
        if names_secret(name, value) {
            self.observe_secret(value);
        }
    }

    /// Hides a client's `value` from now on, in commands and their output.
    pub fn observe_secret(&mut self, value: &str) {
        let value = &*String::from_utf8_lossy(&value.as_bytes()[..value.len().min(MAX_INFERRED)]);
        if value.len() >= MIN_INFERRED && !self.known.iter().any(|known| known == value) {
            if self.known.len() == self.configured + MAX_SECRETS {
                self.known.remove(self.configured);
            }
            self.known.push(value.into());
        }
    }

    /// Hides only the configured secrets. Otherwise a client could blank any host or path in the log, by passing it
    /// as the value of a variable.
    pub(crate) fn hide_configured(&self, text: String) -> String {
        hide(&self.known[..self.configured], text)
    }

    /// Redacts a command's arguments, and keeps up to `room` bytes of them. Also returns whether they were cut.
    pub fn scrub_arguments(&self, arguments: &[impl AsRef<[u8]>], mut room: usize) -> (Vec<String>, bool) {
        let mut texts: Vec<String> = Vec::new();
        for argument in arguments.iter().map(AsRef::as_ref) {
            let is_cut = argument.len() >= room;
            let text = self.scrub(&argument[..argument.len().min(room)], is_cut);
            let is_secret =
                texts.last().is_some_and(|flag| flag.starts_with("--") && names_secret(flag, &text));
            texts.push(if is_secret { REDACTED.into() } else { text });
            if is_cut {
                return (texts, true);
            }
            room -= argument.len() + 1;
        }
        (texts, false)
    }

    /// Redacts a command's output. If the bytes `are_cut`, they may end in the middle of a secret.
    pub fn scrub(&self, bytes: &[u8], are_cut: bool) -> String {
        let mut text = hide(&self.known, String::from_utf8_lossy(bytes).into_owned());
        let cut_length = |secret: &String| {
            let lengths = MIN_SECRET..secret.len().min(text.len() + 1);
            lengths.rev().find(|length| secret.get(..*length).is_some_and(|start| text.ends_with(start)))
        };
        if are_cut && let Some(length) = self.known.iter().filter_map(cut_length).max() {
            text.replace_range(text.len() - length.., REDACTED);
        }
        let lower = text.to_ascii_lowercase();
        if !HINTS.iter().any(|hint| lower.contains(hint)) {
            return text;
        }
        let replace = |found: &Captures| {
            let start = found.iter().skip(1).flatten().next().map_or("", |start| start.as_str());
            format!("{start}{REDACTED}{}", if start.starts_with("://") { "@" } else { "" })
        };
        PATTERNS.replace_all(&text, replace).into_owned()
    }
}

fn names_secret(name: &str, value: &str) -> bool {
    let last = name.rsplit(['_', '-']).next().unwrap_or_default();
    value.len() >= MIN_SECRET && SECRET_NAME_SUFFIXES.iter().any(|word| last.eq_ignore_ascii_case(word))
}

fn hide(secrets: &[String], text: String) -> String {
    let mut found: Vec<_> = secrets.iter().filter(|secret| text.contains(*secret)).collect();
    // One may be part of another.
    found.sort_by_key(|secret| Reverse(secret.len()));
    found.into_iter().fold(text, |text, secret| text.replace(secret, REDACTED))
}
