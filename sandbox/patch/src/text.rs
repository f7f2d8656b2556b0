//! The hunks of a unified diff.

use std::io::{self, Write};
use std::ops::Range;
use std::time::{Duration, Instant};

use similar::algorithms::{Capture, Replace, myers};
use similar::{DiffTag, group_diff_ops};

/// The largest file that is held in memory and compared line by line.
pub const MAX_BYTES: u64 = 4 << 20;
/// How long the search for a short diff may take. After that the hunks are longer, but still right.
const MAX_TIME_PER_FILE: Duration = Duration::from_secs(1);
const MAX_TIME_PER_PATCH: Duration = Duration::from_secs(20);
const CONTEXT_LINES: usize = 3;

pub struct Differ {
    time_left: Duration,
}

impl Differ {
    pub fn new() -> Self {
        Self { time_left: MAX_TIME_PER_PATCH }
    }

    /// Returns how many lines they add, and how many they remove.
    pub fn write_hunks(&mut self, old: &[u8], new: &[u8], output: &mut impl Write) -> io::Result<(u64, u64)> {
        // For git, only a line feed ends a line.
        let [old, new] =
            [old, new].map(|text| text.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>());
        let start = Instant::now();
        let deadline = start + self.time_left.min(MAX_TIME_PER_FILE);
        // `similar::capture_diff` would add a tidying pass that ignores the deadline.
        let mut steps = Replace::new(Capture::new());
        let Ok(()) = myers::diff_deadline(&mut steps, &old, 0..old.len(), &new, 0..new.len(), Some(deadline));
        self.time_left = self.time_left.saturating_sub(start.elapsed());

        let mut added = 0;
        let mut removed = 0;
        for hunk in group_diff_ops(steps.into_inner().into_ops(), CONTEXT_LINES) {
            let (Some(first), Some(last)) = (hunk.first(), hunk.last()) else { continue };
            let before = span(first.old_range().start..last.old_range().end);
            let after = span(first.new_range().start..last.new_range().end);
            writeln!(output, "@@ -{before} +{after} @@")?;
            for step in hunk {
                if step.tag() == DiffTag::Equal {
                    write_lines(b' ', &old[step.old_range()], output)?;
                } else {
                    write_lines(b'-', &old[step.old_range()], output)?;
                    write_lines(b'+', &new[step.new_range()], output)?;
                    added += step.new_range().len() as u64;
                    removed += step.old_range().len() as u64;
                }
            }
        }
        Ok((added, removed))
    }
}

fn span(lines: Range<usize>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => format!("{}", lines.end),
        count => format!("{},{count}", lines.start + 1),
    }
}

fn write_lines(sign: u8, lines: &[&[u8]], output: &mut impl Write) -> io::Result<()> {
    for line in lines {
        output.write_all(&[sign])?;
        output.write_all(line)?;
        if !line.ends_with(b"\n") {
            output.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}
