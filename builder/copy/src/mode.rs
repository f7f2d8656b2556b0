//! The value of `--chmod`.

use std::io;
use std::str::FromStr;

use crate::invalid;

/// Permission bits in octal, or changes to them such as `u=rwX,go+r`.
#[derive(Clone, Debug)]
pub struct Mode(String);

impl FromStr for Mode {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let mode = Self(text.into());
        let hint = "give octal digits such as 755, or changes such as u+x";
        mode.try_apply(0, false)
            .map(|_| mode)
            .ok_or_else(|| invalid(format!("{text:?} is not a mode: {hint}")))
    }
}

impl Mode {
    /// The new bits of a file that has `bits`.
    pub fn apply(&self, bits: u32, is_folder: bool) -> u32 {
        self.try_apply(bits, is_folder).unwrap_or(bits)
    }

    fn try_apply(&self, mut bits: u32, is_folder: bool) -> Option<u32> {
        if self.0.starts_with(|first: char| first.is_ascii_digit()) {
            return u32::from_str_radix(&self.0, 8).ok().filter(|bits| *bits <= 0o7777);
        }
        for clause in self.0.split(',') {
            let (classes, change) = clause.split_at(clause.find(['+', '-', '='])?);
            let mask = union(if classes.is_empty() { "a" } else { classes }, |class| match class {
                'u' => Some(0o4700),
                'g' => Some(0o2070),
                'o' => Some(0o1007),
                'a' => Some(0o7777),
                _ => None,
            })?;
            let named = mask
                & union(&change[1..], |letter| match letter {
                    'r' => Some(0o444),
                    'w' => Some(0o222),
                    'x' => Some(0o111),
                    'X' => Some(if is_folder || bits & 0o111 != 0 { 0o111 } else { 0 }),
                    's' => Some(0o6000),
                    't' => Some(0o1000),
                    _ => None,
                })?;
            bits = match &change[..1] {
                "+" => bits | named,
                "-" => bits & !named,
                _ => bits & !mask | named,
            };
        }
        Some(bits)
    }
}

fn union(letters: &str, bits_of: impl Fn(char) -> Option<u32>) -> Option<u32> {
    letters.chars().try_fold(0, |bits, letter| Some(bits | bits_of(letter)?))
}
