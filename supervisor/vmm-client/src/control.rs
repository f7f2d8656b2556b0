//! A monitor's control channel, which carries one exchange at a time.
//!
//! An exchange that has begun runs to its end in a task of its own. So a caller that is cancelled or times out
//! leaves no half-read answer for the next one, and a monitor that recovers can be used again.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use thawbox_protocol::lock;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::{Answer, Command};
use thawbox_protocol::mux::Channel;
use tokio::time::{Instant, sleep};

use crate::holds::CALLER_TIMEOUT;
use crate::{Error, Holds, join, spawn_blocking};

/// How long a monitor may send nothing while an exchange waits for it, unless its guest is held.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The outer error of each method is a stalled monitor, and the inner one is the channel's.
pub(crate) struct Control {
    channel: Arc<tokio::sync::Mutex<Channel>>,
    stall: StallTimer,
    holds: Holds,
}

/// Since when the current exchange has been waiting for the monitor, if it is.
#[derive(Clone, Default)]
struct StallTimer(Arc<Mutex<Option<Instant>>>);

/// Stops the timer when it is dropped.
struct Waiting<'a>(&'a StallTimer);

/// The channel for blocking code. Only the time inside a read or a write counts as the monitor's.
pub(crate) struct TimedChannel<'a> {
    channel: &'a Channel,
    stall: &'a StallTimer,
}

impl Control {
    pub fn new(channel: Channel, holds: Holds) -> Self {
        Self { channel: Arc::new(channel.into()), stall: StallTimer::default(), holds }
    }

    /// Sends a command that has an answer.
    pub async fn ask(&self, command: Command) -> Result<io::Result<Answer>, Error> {
        self.unless_stalled(async {
            let mut channel = Arc::clone(&self.channel).lock_owned().await;
            let stall = self.stall.clone();
            let exchange = async move {
                let _waiting = stall.start();
                send(&mut *channel, &command).await?;
                receive(&mut *channel).await
            };
            join(tokio::spawn(exchange)).await
        })
        .await
    }

    /// Sends commands that have no answer. A stalled monitor still gets them if it recovers.
    pub async fn send(&self, commands: Vec<Command>) -> Result<io::Result<()>, Error> {
        let channel = Arc::clone(&self.channel);
        let stall = self.stall.clone();
        let exchange = async move {
            let mut channel = channel.lock().await;
            let _waiting = stall.start();
            for command in commands {
                send(&mut *channel, &command).await?;
            }
            Ok(())
        };
        self.unless_stalled(join(tokio::spawn(exchange))).await
    }

    /// Runs a long exchange on a thread that may block.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        exchange: impl FnOnce(&TimedChannel) -> io::Result<T> + Send + 'static,
    ) -> Result<io::Result<T>, Error> {
        self.unless_stalled(async {
            let channel = Arc::clone(&self.channel).lock_owned().await;
            let stall = self.stall.clone();
            spawn_blocking(move || exchange(&TimedChannel { channel: &channel, stall: &stall })).await
        })
        .await
    }

    async fn unless_stalled<T>(&self, exchange: impl Future<Output = T>) -> Result<T, Error> {
        tokio::select! {
            biased;
            outcome = exchange => Ok(outcome),
            error = self.stalled() => Err(error),
        }
    }

    /// Waits until the current exchange, whoever's it is, has waited too long for the monitor.
    async fn stalled(&self) -> Error {
        let mut last_held = None;
        loop {
            sleep(CHECK_INTERVAL).await;
            let hold = self.holds.cause();
            if hold.is_some() {
                last_held = Some(Instant::now());
            }
            let Some(since) = *lock(&self.stall.0) else { continue };
            match hold {
                Some(cause) if since.elapsed() >= CALLER_TIMEOUT => return cause,
                None if since.max(last_held.unwrap_or(since)).elapsed() >= STALL_TIMEOUT => {
                    return Error::MonitorUnresponsive(STALL_TIMEOUT);
                }
                _ => {}
            }
        }
    }
}

impl StallTimer {
    fn start(&self) -> Waiting<'_> {
        *lock(&self.0) = Some(Instant::now());
        Waiting(self)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        *lock(&self.0.0) = None;
    }
}

impl Read for &TimedChannel<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let _waiting = self.stall.start();
        Read::read(&mut { self.channel }, buffer)
    }
}

impl Write for &TimedChannel<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let _waiting = self.stall.start();
        Write::write(&mut { self.channel }, data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::task::Poll;

    use thawbox_protocol::message;
    use thawbox_protocol::monitor::{CONTROL_PORT, Usage};
    use thawbox_test_support::{Wire, now};
    use tokio::time::{advance, timeout};

    use super::*;

    /// Also returns the monitor's end.
    fn connect(wire: &Wire) -> (Control, Channel) {
        let control = Control::new(wire.parent.open(CONTROL_PORT).unwrap(), Holds::default());
        let Poll::Ready(Some((_, monitor))) = wire.child.poll_accept(&now()) else { panic!("no channel") };
        (control, monitor)
    }

    async fn answer_usage(monitor: &mut Channel, pid: u32) {
        assert!(matches!(receive(monitor).await.unwrap(), Command::Usage));
        send(monitor, &Answer::Usage(Usage { pid, ..Usage::default() })).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_cancelled_question_does_not_give_its_answer_to_the_next() {
        let wire = Wire::default();
        let (control, mut monitor) = connect(&wire);
        timeout(CHECK_INTERVAL, control.ask(Command::Usage)).await.unwrap_err();
        answer_usage(&mut monitor, 1).await;
        let (answer, ()) = tokio::join!(control.ask(Command::Usage), answer_usage(&mut monitor, 2));
        assert!(matches!(answer, Ok(Ok(Answer::Usage(Usage { pid: 2, .. })))), "{answer:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_monitor_fails_every_caller_and_is_still_resumed_if_it_recovers() {
        let wire = Wire::default();
        let (control, mut monitor) = connect(&wire);
        let began = Instant::now();
        let error = control.ask(Command::Usage).await.unwrap_err();
        assert_eq!(error.to_string(), "the monitor did not answer within 60 s");
        assert_eq!(began.elapsed(), STALL_TIMEOUT);
        control.send(vec![Command::Resume]).await.unwrap_err();
        assert_eq!(began.elapsed(), STALL_TIMEOUT + CHECK_INTERVAL);

        answer_usage(&mut monitor, 1).await;
        assert!(matches!(receive(&mut monitor).await.unwrap(), Command::Resume));
    }

    #[tokio::test(start_paused = true)]
    async fn a_hold_is_no_stall_and_a_long_one_is_given_as_the_cause() {
        let wire = Wire::default();
        let (control, mut monitor) = connect(&wire);
        control.holds.memory.begin("held".into());
        let slow_monitor = async {
            sleep(STALL_TIMEOUT * 3 / 2).await;
            control.holds.memory.end();
            sleep(STALL_TIMEOUT / 2).await;
            answer_usage(&mut monitor, 1).await;
        };
        tokio::join!(control.ask(Command::Usage), slow_monitor).0.unwrap().unwrap();

        control.holds.memory.begin("held".into());
        assert_eq!(control.ask(Command::Usage).await.unwrap_err().to_string(), "held");
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_exchange_fails_only_once_the_monitor_sends_nothing() {
        let wire = Wire::default();
        let (control, mut monitor) = connect(&wire);
        // It sends back each number, to show that it has been read.
        let echo = control.run_blocking::<()>(|mut channel| {
            loop {
                let number: u8 = message::receive(&mut channel)?;
                message::send(&mut channel, &number)?;
            }
        });
        let slow_monitor = async {
            for number in 0..4_u8 {
                advance(STALL_TIMEOUT / 2).await;
                send(&mut monitor, &number).await.unwrap();
                assert_eq!(receive::<u8>(&mut monitor).await.unwrap(), number);
            }
        };
        tokio::pin!(echo);
        tokio::select! {
            early = &mut echo => panic!("{early:?}"),
            () = slow_monitor => {}
        }
        // The paused clock does not move by itself while a blocking task runs.
        let clock = async {
            loop {
                advance(CHECK_INTERVAL).await;
            }
        };
        let outcome = tokio::select! {
            outcome = echo => outcome,
            never = clock => never,
        };
        assert!(matches!(outcome, Err(Error::MonitorUnresponsive(_))), "{outcome:?}");
    }
}
