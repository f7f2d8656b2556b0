//! Keeps the two ends of a stream of any length.

use std::collections::VecDeque;

/// How much of each end is kept.
pub const END_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Clip {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
}

impl Clip {
    pub fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let (head, rest) = bytes.split_at(bytes.len().min(END_BYTES - self.head.len()));
        self.head.extend(head);
        self.tail.extend(&rest[rest.len().saturating_sub(END_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(END_BYTES));
    }

    /// The stream as text, with a notice in the place of what is missing.
    pub fn into_text(self) -> String {
        let Self { head, tail, total } = self;
        let tail = Vec::from(tail);
        if total == (head.len() + tail.len()) as u64 {
            return String::from_utf8_lossy(&[head, tail].concat()).into_owned();
        }
        let partial = tail.iter().take(3).take_while(|byte| **byte & 0xc0 == 0x80).count();
        let head = whole_characters(&head);
        let tail = &tail[partial..];
        let missing = total - (head.len() + tail.len()) as u64;
        let head = String::from_utf8_lossy(head);
        let tail = String::from_utf8_lossy(tail);
        format!("{head}\n[output cut: {missing} of {total} bytes are missing here]\n{tail}")
    }
}

/// `bytes` without the start of a character that a cut has left at their end.
pub fn whole_characters(bytes: &[u8]) -> &[u8] {
    let partial = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
    &bytes[..bytes.len() - partial]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clipped(text: &str, piece: usize) -> String {
        let mut clip = Clip::default();
        text.as_bytes().chunks(piece).for_each(|bytes| clip.push(bytes));
        clip.into_text()
    }

    #[test]
    fn what_fits_is_whole_even_with_a_character_across_the_middle() {
        let text = format!("x{}x", "é".repeat(END_BYTES - 1));
        assert_eq!(clipped(&text, 7), text);
    }

    #[test]
    fn a_cut_splits_no_character_and_counts_every_byte() {
        let text = "€".repeat(100_000);
        let end = "€".repeat(END_BYTES / 3);
        let missing = text.len() - 2 * end.len();
        for piece in [1, 1000, text.len()] {
            let expected = format!("{end}\n[output cut: {missing} of 300000 bytes are missing here]\n{end}");
            assert_eq!(clipped(&text, piece), expected);
        }
    }
}
