//! Text from a peer that is not trusted.

use std::path::Path;

/// The most characters of it that are shown.
const MAX_SHOWN: usize = 4096;

/// Whether `character` could act on a terminal, end a line or reorder one, and so must be shown as an escape.
pub fn needs_escape(character: char) -> bool {
    let is_layout = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || is_layout
}

/// Makes one line of `text`, which cannot act on a terminal. A long text loses its middle, since a cause comes last.
pub fn printable(text: &str) -> String {
    let omitted = MAX_SHOWN / 2..text.chars().count().saturating_sub(MAX_SHOWN / 2);
    let mut safe = String::new();
    for (index, character) in text.chars().enumerate() {
        if omitted.contains(&index) {
            safe.extend((index == omitted.start).then_some('…'));
        } else if needs_escape(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// As [`printable`], for a path. Bytes that are not UTF-8 become U+FFFD.
pub fn printable_path(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_line_breaks_are_shown_and_not_obeyed() {
        assert_eq!(printable("é\x1b[2J\nthawbox: \u{9b}"), r"é\u{1b}[2J\nthawbox: \u{9b}");
        assert_eq!(printable("a\u{202e}b\u{2028}"), r"a\u{202e}b\u{2028}");
    }

    #[test]
    fn a_long_text_keeps_both_its_ends() {
        let shown = printable(&format!("cannot open {}: no such file", "x".repeat(1 << 20)));
        assert_eq!(shown.chars().count(), MAX_SHOWN + 1);
        assert!(shown.starts_with("cannot open x") && shown.ends_with("x: no such file"));
    }
}
