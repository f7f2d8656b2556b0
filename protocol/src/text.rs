//! Text from a peer that is not trusted.

/// Whether `character` could act on a terminal, end a line or reorder one, and so must be shown as an escape.
pub fn needs_escape(character: char) -> bool {
    let is_layout = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || is_layout
}
