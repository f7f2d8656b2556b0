//! What tests and fuzz harnesses share. A harness is a `fn(&[u8])` that panics when an invariant is broken.

mod confinement;
pub mod fuse;
mod input;
mod scratch;
mod seeded;
mod wire;

pub use confinement::{confined, scratch_root};
pub use input::Input;
pub use scratch::{Scratch, paths};
pub use seeded::{check_seeds, reached};
pub use wire::{Wire, now, pattern};

/// Fails if `text` could act on a terminal, or pass for a second line.
#[track_caller]
pub fn assert_printable(text: &impl ToString) {
    let text = text.to_string();
    assert!(!text.contains(char::is_control), "{text:?} is not safe to print");
}
