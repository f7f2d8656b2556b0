//! Keeps a guest's wall clock at the host's. The guest's own runs at the rate of the host's crystal, which NTP does not
//! correct, and so would be out by seconds each day.

use std::convert::Infallible;
use std::future::pending;
use std::sync::atomic::Ordering;
use std::time::{Duration, UNIX_EPOCH};

use thawbox_guest_protocol::agent::{Op, Reply};
use thawbox_vmm_client::{Error, Vm};
use tokio::time::sleep;

use crate::agent::Agent;

const INTERVAL: Duration = Duration::from_secs(60);

pub async fn keep_in_step(agent: &Agent) -> Infallible {
    loop {
        sleep(INTERVAL).await;
        if agent.is_stopped.load(Ordering::SeqCst) {
            continue;
        }
        match correct(&agent.vm).await {
            // The agent of an older snapshot does not know the request.
            Err(Error::Refused(cause)) => {
                tracing::debug!(cause, "the guest's clock is left to itself");
                return pending().await;
            }
            Err(error) => tracing::debug!(%error, "cannot correct the guest's clock"),
            Ok(()) => {}
        }
    }
}

async fn correct(vm: &Vm) -> Result<(), Error> {
    let now = || UNIX_EPOCH.elapsed().unwrap_or_default();
    let asked = now();
    let Reply::Time(guest) = vm.ask(Op::ReadClock).await? else { return Err(Error::Protocol("agent")) };
    match certain_offset(asked, guest, now()) {
        0 => Ok(()),
        offset => vm.ask(Op::AdjustClock(offset)).await.map(drop),
    }
}

/// The microseconds to add to a clock that read `guest` at some moment between `asked` and `answered`. However slow the
/// answer was, that brings it no further from the truth.
fn certain_offset(asked: Duration, guest: Duration, answered: Duration) -> i64 {
    let [asked, guest, answered] =
        [asked, guest, answered].map(|time| time.as_micros().try_into().unwrap_or(i64::MAX));
    guest.max(asked).min(answered) - guest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_error_that_a_slow_answer_cannot_explain_is_corrected() {
        let offset = |guest| certain_offset(Duration::from_micros(100), guest, Duration::from_micros(900));
        assert_eq!([70, 100, 500, 900, 950].map(Duration::from_micros).map(offset), [30, 0, 0, 0, -50]);
        assert_eq!(offset(Duration::MAX), 900 - i64::MAX);
    }
}
