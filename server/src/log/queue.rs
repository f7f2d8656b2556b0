//! A bounded queue of lines, and the thread that writes them.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;

use thawbox_protocol::lock;

/// The least time between two lines that say how many were dropped.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Adding a line never waits for the reader.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    pub(super) dropped: Counter,
}

#[derive(Default)]
struct State {
    lines: VecDeque<String>,
    /// The size of those, and of the line that is being written.
    bytes: usize,
    /// How many dropped lines the reader has not been told of.
    unreported: u64,
    is_flushing: bool,
}

enum Job {
    Line(String),
    /// Say that this many lines were dropped.
    Report(u64),
}

impl Queue {
    /// `report` makes the line that says how many lines were dropped.
    pub fn spawn(mut output: impl Write + Send + 'static, report: fn(u64) -> String) -> Arc<Self> {
        let queue = Arc::new(Self::default());
        let source = queue.clone();
        let write_lines = move || {
            let mut next_report = Instant::now();
            loop {
                match source.next_job(next_report) {
                    Job::Line(line) => {
                        if output.write_all(line.as_bytes()).is_err() {
                            source.count_dropped();
                        }
                        lock(&source.state).bytes -= line.len();
                    }
                    Job::Report(count) => {
                        let is_written = output.write_all(report(count).as_bytes()).is_ok();
                        let mut state = lock(&source.state);
                        if is_written || state.is_flushing {
                            state.unreported -= count;
                        }
                        next_report = Instant::now() + REPORT_INTERVAL;
                    }
                }
                source.changed.notify_all();
            }
        };
        // Without the thread the queue fills up, and lines are counted as dropped.
        let _ = thread::Builder::new().name("log".into()).spawn(write_lines);
        queue
    }

    /// Drops the line if the queue would hold more than `limit` bytes with it. Never waits for the reader.
    pub fn push(&self, line: String, limit: usize) {
        let mut state = lock(&self.state);
        if state.bytes + line.len() > limit {
            drop(state);
            return self.count_dropped();
        }
        state.bytes += line.len();
        state.lines.push_back(line);
        self.changed.notify_all();
    }

    pub(super) fn count_dropped(&self) {
        self.dropped.inc();
        lock(&self.state).unreported += 1;
        self.changed.notify_all();
    }

    /// Waits until every line has been written or reported as dropped, but no longer than `timeout`.
    pub fn flush(&self, timeout: Duration) {
        let mut state = lock(&self.state);
        state.is_flushing = true;
        self.changed.notify_all();
        drop(
            self.changed.wait_timeout_while(state, timeout, |state| state.bytes > 0 || state.unreported > 0),
        );
    }

    fn next_job(&self, next_report: Instant) -> Job {
        let mut state = lock(&self.state);
        loop {
            let until_report = next_report.saturating_duration_since(Instant::now());
            if state.unreported > 0 && (state.is_flushing || until_report.is_zero()) {
                return Job::Report(state.unreported);
            }
            if let Some(line) = state.lines.pop_front() {
                return Job::Line(line);
            }
            state = if state.unreported > 0 {
                self.changed.wait_timeout(state, until_report).unwrap_or_else(PoisonError::into_inner).0
            } else {
                self.changed.wait(state).unwrap_or_else(PoisonError::into_inner)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn while_nobody_reads_lines_are_dropped_and_afterwards_each_is_accounted_for() {
        const LINES: u64 = 10_000;
        let (reader, writer) = std::io::pipe().unwrap();
        let queue = Queue::spawn(writer, |count| format!("dropped {count}\n"));
        for number in 0..LINES {
            queue.push(format!("{number:0999}\n"), 10_000);
        }
        queue.push("urgent\n".into(), 20_000);
        queue.flush(Duration::ZERO);

        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        let mut written = Vec::new();
        let mut dropped = 0;
        let mut urgent = 0;
        while written.len() as u64 + dropped + urgent <= LINES {
            let line = lines.next().unwrap();
            match line.strip_prefix("dropped ") {
                Some(count) => dropped += count.parse::<u64>().unwrap(),
                None if line == "urgent" => urgent += 1,
                None => written.push(line),
            }
        }
        assert!(dropped > 0 && written.is_sorted());
        assert_eq!((urgent, queue.dropped.get()), (1, dropped));
    }
}
