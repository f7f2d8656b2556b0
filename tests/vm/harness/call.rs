//! One invocation of `thawbox`: before, while and after it runs.

use std::ffi::OsStr;
use std::fmt;
use std::io::{Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;

use super::{Process, TIMEOUT, comes_true, comes_true_within};

/// How thawbox's own lines on stderr begin.
const PREFIX: &str = "thawbox: ";
const SHOWN_BYTES: usize = 4000;

/// By default, stdin is empty and both outputs are captured.
#[must_use]
pub struct Call(Command);

impl Call {
    pub(super) fn new() -> Self {
        // Otherwise thawbox would inherit any signal that the tests ignore, such as SIGHUP under `nohup`.
        let mut command = Command::new("/usr/bin/env");
        command.args(["--default-signal", env!("CARGO_BIN_EXE_thawbox")]);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(command)
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.0);
        self
    }

    pub fn args(self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.with(|command| command.args(arguments))
    }

    /// Ends the command line with a shell script to run.
    pub fn sh(self, script: &str) -> Self {
        self.args(["--", "sh", "-c", script])
    }

    /// Ends the command line with a Python program to run.
    pub fn python(self, program: &str) -> Self {
        self.args(["--", "python3", "-c", program])
    }

    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.with(|command| command.env(name, value))
    }

    pub fn stdin(self, source: impl Into<Stdio>) -> Self {
        self.with(|command| command.stdin(source))
    }

    pub fn stdout(self, sink: impl Into<Stdio>) -> Self {
        self.with(|command| command.stdout(sink))
    }

    pub fn start(mut self) -> Running {
        let arguments: Vec<_> = self.0.get_args().skip(2).collect();
        let line = format!("thawbox {arguments:?}");
        let mut child = self.0.spawn().expect("thawbox starts");
        let stdout = Capture::of(child.stdout.take());
        let stderr = Capture::of(child.stderr.take());
        Running { line, child, stdout, stderr, timeout: TIMEOUT }
    }

    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.start().finish()
    }

    /// Returns its stdout.
    #[track_caller]
    pub fn succeeds(self) -> String {
        self.exits(0).text()
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Outcome {
        self.start().exits(code)
    }

    /// Expects thawbox itself to fail, with a message that contains `cause`.
    #[track_caller]
    pub fn fails(self, cause: &str) -> Outcome {
        self.start().fails(cause)
    }

    /// The array that a listing prints.
    #[track_caller]
    pub fn rows(self) -> Vec<Value> {
        serde_json::from_str(&self.succeeds()).expect("a listing is a JSON array")
    }
}

/// Dropping it kills the process.
pub struct Running {
    line: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
    timeout: Duration,
}

impl Running {
    /// For a command that does as much as so many tests: the wait for its end lasts that many times longer.
    pub fn counting_as(mut self, tests: u32) -> Self {
        self.timeout *= tests;
        self
    }

    /// Takes `source` to be its stdout.
    pub fn heard_through(mut self, source: impl Read + Send + 'static) -> Self {
        self.stdout = Capture::of(Some(source));
        self
    }

    pub fn process(&self) -> Process {
        Process::new(self.child.id().into())
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Writes to its stdin, which must be piped.
    pub fn send(&mut self, text: &str) {
        self.child.stdin.as_ref().expect("stdin is piped").write_all(text.as_bytes()).unwrap();
    }

    /// Waits until its stdout contains `text`.
    #[track_caller]
    pub fn prints(&self, text: &str) {
        let printed = || String::from_utf8_lossy(&self.stdout.bytes()).contains(text);
        comes_true(|| self.stdout.is_over() || printed());
        assert!(printed(), "{text:?} was never printed by {}", self.outcome(None));
    }

    /// Closes its stdin, and waits until it has exited and nothing holds its outputs open.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        let outcome = self.finish_or_give_up();
        assert!(outcome.status.is_some(), "gave up waiting for {outcome}");
        outcome
    }

    pub(super) fn finish_or_give_up(mut self) -> Outcome {
        self.child.stdin = None;
        let ended = comes_true_within(self.timeout, || {
            self.has_exited() && self.stdout.is_over() && self.stderr.is_over()
        });
        let status = ended.then(|| self.child.wait().unwrap());
        self.outcome(status)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Outcome {
        let outcome = self.finish();
        assert!(outcome.code() == Some(code), "expected exit status {code} from {outcome}");
        outcome
    }

    /// As [`Call::fails`].
    #[track_caller]
    pub fn fails(self, cause: &str) -> Outcome {
        let outcome = self.exits(125);
        outcome.says(PREFIX).says(cause);
        outcome
    }

    fn outcome(&self, status: Option<ExitStatus>) -> Outcome {
        Outcome { line: self.line.clone(), status, stdout: self.stdout.bytes(), stderr: self.stderr.bytes() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Collects a stream on a thread of its own.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Capture {
    fn of(source: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = bytes.clone();
        let reader = source.map(|mut source| {
            thread::spawn(move || {
                let mut piece = vec![0; 64 << 10];
                // A terminal ends with an error.
                while let Ok(length @ 1..) = source.read(&mut piece) {
                    sink.lock().unwrap().extend(&piece[..length]);
                }
            })
        });
        Self { bytes, reader }
    }

    fn bytes(&self) -> Vec<u8> {
        self.bytes.lock().unwrap().clone()
    }

    fn is_over(&self) -> bool {
        self.reader.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

pub struct Outcome {
    line: String,
    status: Option<ExitStatus>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Outcome {
    pub fn code(&self) -> Option<i32> {
        self.status?.code()
    }

    /// Its stdout.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Expects `text` on its stderr.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(String::from_utf8_lossy(&self.stderr).contains(text), "expected {text:?} from {self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let status = self.status.map_or("not finished".into(), |status| status.to_string());
        write!(formatter, "{} ({status})", self.line)?;
        for (name, bytes) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let tail = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(SHOWN_BYTES)..]);
            write!(formatter, "\n--- {name}, {} bytes\n{tail}", bytes.len())?;
        }
        Ok(())
    }
}
