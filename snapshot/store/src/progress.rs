//! Telling a person how a slow job is going.

use std::io::{self, Read};
use std::sync::{Mutex, PoisonError};

/// Each stands for a twentieth of the job, and a line is reported for each.
const CELLS: u64 = 20;
/// A smaller job is over before anybody looks.
const MIN_BYTES: u64 = 1_000_000;

/// Receives one line for a person about each step of a slow job.
pub type Progress<'a> = &'a (dyn Fn(&str) + Send + Sync);

/// Reports lines such as `[#####...............]  25% downloading, 80.0 MB`.
pub struct ProgressBar<'a> {
    label: String,
    total: u64,
    is_shown: bool,
    done: Mutex<u64>,
    progress: Progress<'a>,
}

impl<'a> ProgressBar<'a> {
    /// For a job of `total` bytes.
    pub fn new(label: &str, total: u64, progress: Progress<'a>) -> Self {
        let label = format!("{label}, {:.1} MB", total as f64 / 1e6);
        Self { is_shown: total >= MIN_BYTES, ..Self::of_steps(&label, total, progress) }
    }

    /// For a job of `total` steps.
    pub fn of_steps(label: &str, total: u64, progress: Progress<'a>) -> Self {
        Self { label: label.into(), total, is_shown: total > 0, done: Mutex::default(), progress }
    }

    /// Counts the bytes that are read from `reader`.
    pub fn reading(&'a self, reader: impl Read + Send + 'a) -> impl Read + Send + 'a {
        CountedReader { reader, bar: self }
    }

    /// Counts more bytes or steps.
    pub fn advance(&self, amount: u64) {
        let cells = |done: u64| {
            (u128::from(done.min(self.total)) * u128::from(CELLS) / u128::from(self.total)) as usize
        };
        let mut done = self.done.lock().unwrap_or_else(PoisonError::into_inner);
        let before = *done;
        *done += amount;
        if self.is_shown && cells(*done) > cells(before) {
            let bar = "#".repeat(cells(*done));
            (self.progress)(&format!("[{bar:.<20}] {:3}% {}", 5 * bar.len(), self.label));
        }
    }

    /// Whether `line` is a bar that is not full, and so may be overwritten by the next line.
    pub fn is_unfinished(line: &str) -> bool {
        line.starts_with("[#") && line.get(CELLS as usize..).is_some_and(|rest| rest.starts_with(".] "))
    }
}

struct CountedReader<'a, R> {
    reader: R,
    bar: &'a ProgressBar<'a>,
}

impl<R: Read> Read for CountedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer).inspect(|count| self.bar.advance(*count as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_reported_for_each_cell_and_only_the_last_stays_on_a_terminal() {
        let lines = Mutex::new(Vec::new());
        let report = |line: &str| lines.lock().unwrap().push(line.to_owned());
        let bar = ProgressBar::new("copying", 80_000_000, &report);
        for _ in 0..801 {
            bar.advance(100_000);
        }
        let lines = lines.into_inner().unwrap();
        assert_eq!(lines[4], "[#####...............]  25% copying, 80.0 MB");
        assert_eq!(lines.iter().position(|line| !ProgressBar::is_unfinished(line)), Some(19));
        assert_eq!(lines.len(), 20);
    }
}
