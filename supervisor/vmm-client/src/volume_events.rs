//! What a monitor reports of its guest's operations on volumes.

use std::sync::Mutex;
use std::task::{Context, Poll, Waker, ready};

use thawbox_protocol::monitor::{Activity, MAX_REPORTED_PATH};
use thawbox_protocol::mux::{Channel, WINDOW};
use thawbox_protocol::{lock, message};

use crate::Error;

/// This many bytes are taken at once.
const BATCH: usize = 4 << 10;
const MAX_MESSAGE: usize = 3 * MAX_REPORTED_PATH;

/// The supervisor's end of [`thawbox_protocol::monitor::ACTIVITY_PORT`].
pub struct VolumeEvents {
    channel: Channel,
    /// What has arrived and not been passed on, and the waker of [`Self::follow`], which [`Self::catch_up`] must
    /// leave in place.
    inbox: Mutex<(Vec<u8>, Waker)>,
}

impl VolumeEvents {
    pub(crate) fn new(channel: Channel) -> Self {
        Self { channel, inbox: Mutex::new((Vec::new(), Waker::noop().clone())) }
    }

    /// Passes each report to `record`, until there are no more or one makes no sense, which `record` says with `false`.
    pub async fn follow(&self, mut record: impl FnMut(Activity) -> bool) -> Result<(), Error> {
        while std::future::poll_fn(|context| self.take(Some(context.waker()), &mut record)).await? {
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Passes on those that have arrived, ahead of [`Self::follow`].
    pub fn catch_up(&self, mut record: impl FnMut(Activity) -> bool) {
        for _ in 0..=WINDOW / BATCH {
            if !matches!(self.take(None, &mut record), Poll::Ready(Ok(true))) {
                break;
            }
        }
    }

    /// Tells the monitor whether to allow what it would report.
    pub fn allow(&self, is_allowed: bool) {
        // Only a monitor that has stopped reading has no room.
        if self.channel.poll_send(&Context::from_waker(Waker::noop()), &[is_allowed.into()]).is_pending() {
            tracing::warn!(is_allowed, "cannot tell the monitor whether to allow operations on volumes");
        }
    }

    /// `false` means that there will be no more.
    fn take(
        &self,
        waker: Option<&Waker>,
        record: &mut impl FnMut(Activity) -> bool,
    ) -> Poll<Result<bool, Error>> {
        let (unread, last_waker) = &mut *lock(&self.inbox);
        if let Some(waker) = waker {
            last_waker.clone_from(waker);
        }
        // A malformed report is left in place, so that `follow` fails on it too.
        if message::is_whole(unread) || unread.len() > MAX_MESSAGE {
            return Poll::Ready(Err(Error::Protocol("monitor")));
        }
        let mut batch = [0; BATCH];
        let Ok(length @ 1..) =
            ready!(self.channel.poll_receive(&Context::from_waker(last_waker), &mut batch))
        else {
            return Poll::Ready(Ok(false));
        };
        unread.extend(&batch[..length]);
        let mut rest = &unread[..];
        let mut recorded = 0;
        while message::is_whole(rest) && message::receive(&mut rest).is_ok_and(&mut *record) {
            recorded = unread.len() - rest.len();
        }
        unread.drain(..recorded);
        Poll::Ready(Ok(true))
    }
}
