//! The user's terminal.

use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use thawbox_sandbox::TerminalSize;

/// Ctrl-P and then Ctrl-Q.
const DETACH_KEYS: [u8; 2] = [0x10, 0x11];

/// Its size, if there is one.
pub fn size() -> Option<TerminalSize> {
    let mut sizes = [stdout(), stdin(), stderr()].into_iter().filter_map(|file| tcgetwinsize(file).ok());
    let size = sizes.find(|size| size.ws_row > 0 && size.ws_col > 0)?;
    Some(TerminalSize { rows: size.ws_row, columns: size.ws_col })
}

/// Leaves all keys to the guest's terminal, until it is dropped.
pub struct Raw(Termios);

impl Raw {
    /// `None` if stdin is no terminal.
    pub fn enter() -> Option<Self> {
        let usual = tcgetattr(stdin()).ok()?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(usual))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // It fails only if the terminal is gone.
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

/// Looks for the keys that detach from a command.
#[derive(Default)]
pub struct DetachKeys {
    holds_first: bool,
}

impl DetachKeys {
    /// What to pass on of `typed`, and whether to detach after that.
    pub fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, bool) {
        let mut passed = Vec::new();
        for &key in typed {
            if std::mem::take(&mut self.holds_first) {
                if key == DETACH_KEYS[1] {
                    return (passed, true);
                }
                passed.push(DETACH_KEYS[0]);
            }
            self.holds_first = key == DETACH_KEYS[0];
            passed.extend((!self.holds_first).then_some(key));
        }
        (passed, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_sequence_detaches() {
        let mut keys = DetachKeys::default();
        assert_eq!(keys.filter(b"a\x11\x10"), (b"a\x11".to_vec(), false));
        assert_eq!(keys.filter(b"b\x10\x10"), (b"\x10b\x10".to_vec(), false));
        assert_eq!(keys.filter(b"\x11c"), (Vec::new(), true));
    }
}
