//! Corrects the wall clock.

use std::io;

use super::checked;

/// As for ntpd. Linux slews by 0.5 ms a second, so this much takes four minutes.
const MAX_SLEW_MICROSECONDS: u64 = 128_000;

/// Slews the clock by a small offset, so that it never runs backwards, and steps it by a large one.
pub fn adjust(microseconds: i64) -> io::Result<()> {
    // SAFETY: it holds only numbers.
    let blank: libc::timex = unsafe { std::mem::zeroed() };
    let mut request = if microseconds.unsigned_abs() <= MAX_SLEW_MICROSECONDS {
        libc::timex { modes: libc::ADJ_OFFSET_SINGLESHOT, offset: microseconds, ..blank }
    } else {
        let time = libc::timeval {
            tv_sec: microseconds.div_euclid(1_000_000),
            tv_usec: microseconds.rem_euclid(1_000_000),
        };
        libc::timex { modes: libc::ADJ_SETOFFSET, time, ..blank }
    };
    // SAFETY: the call reads and updates one `timex`.
    checked(unsafe { libc::adjtimex(&mut request) }).map(drop)
}
