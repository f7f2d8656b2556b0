//! Keeps secrets out of a log: those that it has been told, and whatever looks like one.

use std::cmp::Reverse;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

const MARK: &str = "[redacted]";
/// A shorter value would be found in all sorts of text.
const MIN_SECRET: usize = 4;
const MAX_SECRETS: usize = 256;
/// The same for a value that is only taken for a secret.
const MIN_NOTICED: usize = 8;
/// A record holds no more of any text, so the rest of such a value can never show with its beginning.
const MAX_NOTICED: usize = 64 << 10;
const LAST_WORDS: [&str; 7] = ["secret", "token", "password", "passwd", "credentials", "key", "apikey"];
/// Text with none of these matches no shape, which spares most starts the making of the expression.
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

/// In each shape, the one group is what stays.
static SHAPES: LazyLock<Regex> = LazyLock::new(|| {
    let shapes = [
        r#"(://[^/\s:@]*:)[^/\s@]+@"#,
        r#"(?i:\b(authorization["']?: *["']?(?:bearer|basic|token) |bearer )[\w.~+/=-]{8,})"#,
        r#"(?i:((?:secret|token|password|passwd|api[_-]?key|access[_-]?key)["']?(?:=|: ?)["']?)[^\s"'&;|<>()`$]{4,})"#,
        r#"(?i:(--(?:\w+-)*(?:secret|token|password|passwd|credentials|key)[= ]["']?)[^\s"'&;|<>()`$]{4,})"#,
        r#"\b(sk-|gh[pos]_|github_pat_|xox[abp]-)[\w-]{16,}"#,
        r#"(-----BEGIN [A-Z ]*PRIVATE KEY-----)[A-Za-z0-9+/=\s]+"#,
    ];
    Regex::new(&shapes.join("|")).expect("the shapes are valid")
});

/// The secrets of one sandbox.
#[derive(Default)]
pub struct Redactor {
    /// The oldest first.
    known: Vec<String>,
    /// So many of them are never forgotten.
    kept: usize,
}

impl Redactor {
    /// One that hides `secrets`.
    pub fn new(secrets: impl IntoIterator<Item = String>) -> Self {
        let known: Vec<_> = secrets.into_iter().filter(|secret| secret.len() >= MIN_SECRET).collect();
        Self { kept: known.len(), known }
    }

    /// Hides `value` from now on, if the variable `name` seems to hold a secret.
    pub fn notice(&mut self, name: &str, value: &str) {
        let value = &*String::from_utf8_lossy(&value.as_bytes()[..value.len().min(MAX_NOTICED)]);
        if value.len() >= MIN_NOTICED
            && names_secret(name, value)
            && !self.known.iter().any(|known| known == value)
        {
            if self.known.len() == self.kept + MAX_SECRETS {
                self.known.remove(self.kept);
            }
            self.known.push(value.into());
        }
    }

    /// What a client has only made it notice is not hidden here, or that could blank any host or path.
    pub(crate) fn hide_configured(&self, text: String) -> String {
        hide(&self.known[..self.kept], text)
    }

    /// Makes text of a command's arguments, of up to `room` bytes in all. Also returns whether they were cut.
    pub fn scrub_arguments(&self, arguments: &[impl AsRef<[u8]>], mut room: usize) -> (Vec<String>, bool) {
        let mut texts: Vec<String> = Vec::new();
        for argument in arguments.iter().map(AsRef::as_ref) {
            let is_cut = argument.len() >= room;
            let text = self.scrub(&argument[..argument.len().min(room)], is_cut);
            let is_secret =
                texts.last().is_some_and(|flag| flag.starts_with("--") && names_secret(flag, &text));
            texts.push(if is_secret { MARK.into() } else { text });
            if is_cut {
                return (texts, true);
            }
            room -= argument.len() + 1;
        }
        (texts, false)
    }

    /// Makes text of a command's output. If the bytes `are_cut`, they may end within a secret.
    pub fn scrub(&self, bytes: &[u8], are_cut: bool) -> String {
        let mut text = hide(&self.known, String::from_utf8_lossy(bytes).into_owned());
        let begun = |secret: &String| {
            let lengths = MIN_SECRET..secret.len().min(text.len() + 1);
            lengths.rev().find(|length| secret.get(..*length).is_some_and(|start| text.ends_with(start)))
        };
        if are_cut && let Some(length) = self.known.iter().filter_map(begun).max() {
            text.replace_range(text.len() - length.., MARK);
        }
        let lower = text.to_ascii_lowercase();
        if !HINTS.iter().any(|hint| lower.contains(hint)) {
            return text;
        }
        let replace = |found: &Captures| {
            let start = found.iter().skip(1).flatten().next().map_or("", |start| start.as_str());
            format!("{start}{MARK}{}", if start.starts_with("://") { "@" } else { "" })
        };
        SHAPES.replace_all(&text, replace).into_owned()
    }
}

fn names_secret(name: &str, value: &str) -> bool {
    let last = name.rsplit(['_', '-']).next().unwrap_or_default();
    value.len() >= MIN_SECRET && LAST_WORDS.iter().any(|word| last.eq_ignore_ascii_case(word))
}

fn hide(secrets: &[String], text: String) -> String {
    let mut found: Vec<_> = secrets.iter().filter(|secret| text.contains(*secret)).collect();
    // One may be part of another.
    found.sort_by_key(|secret| Reverse(secret.len()));
    found.into_iter().fold(text, |text, secret| text.replace(secret, MARK))
}
