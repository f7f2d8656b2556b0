//! Signals: those that this process gets, and their names.

use std::future::poll_fn;
use std::task::Poll;
use std::{fs, io};

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

/// Linux's names for the signals from 1 up.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
    TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const HIGHEST: u8 = 64;

/// The signals that ask this process to end.
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        // A file that may not grow is then an error that a save can report, like a full disk.
        let _ = listen(Signal::XFSZ)?;
        let hang_up = (!is_ignored(Signal::HUP)).then_some(Signal::HUP);
        let caught = [Signal::INT, Signal::TERM, Signal::QUIT].into_iter().chain(hang_up);
        caught.map(|signal| Ok((signal, listen(signal)?))).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let arrived = self
                .0
                .iter_mut()
                .find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Runs `work`, unless a signal comes first. Then `work` is dropped, and the error is the exit status.
    pub async fn interrupt<T>(&mut self, work: impl Future<Output = T>) -> Result<T, u8> {
        tokio::select! {
            result = work => Ok(result),
            signal = self.next() => Err(status(signal)),
        }
    }
}

pub fn listen(signal: Signal) -> io::Result<unix::Signal> {
    unix::signal(SignalKind::from_raw(signal.as_raw()))
}

/// The exit status that stands for a signal.
pub fn status(signal: Signal) -> u8 {
    128 + signal.as_raw() as u8
}

/// As `nohup` arranges.
fn is_ignored(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}

/// Reads `9`, `KILL`, `kill` or `SIGKILL`.
pub fn parse(text: &str) -> Result<u8, String> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let by_name =
        || (1..).zip(NAMES.split(' ')).find_map(|(number, known)| (known == name).then_some(number));
    let number = text.parse().ok().filter(|number| (1..=HIGHEST).contains(number)).or_else(by_name);
    number.ok_or_else(|| format!("give a signal's name, such as TERM, or a number from 1 to {HIGHEST}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_have_linuxs_numbers() {
        for (text, signal) in
            [("9", Signal::KILL), ("term", Signal::TERM), ("SIGTSTP", Signal::TSTP), ("SYS", Signal::SYS)]
        {
            assert_eq!(parse(text), Ok(signal.as_raw() as u8));
        }
        assert!(["0", "65", "", "SIG", "FOO"].iter().all(|text| parse(text).is_err()));
    }
}
