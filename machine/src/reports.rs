//! What a monitor reports of its guest's doings on shares.

use std::sync::Mutex;
use std::task::{Context, Poll, Waker, ready};

use thawbox_protocol::link::{Channel, WINDOW};
use thawbox_protocol::monitor::{Activity, MAX_REPORTED_PATH};
use thawbox_protocol::{lock, message};

use crate::Error;

/// So many bytes are taken at once.
const BATCH: usize = 4 << 10;
const MAX_MESSAGE: usize = 3 * MAX_REPORTED_PATH;

/// The supervisor's end of [`thawbox_protocol::monitor::ACTIVITY_PORT`].
pub struct Reports {
    channel: Channel,
    /// What has arrived and not been noted, and the waker that whoever reads out of turn must leave in place.
    inbox: Mutex<(Vec<u8>, Waker)>,
}

impl Reports {
    pub(crate) fn new(channel: Channel) -> Self {
        Self { channel, inbox: Mutex::new((Vec::new(), Waker::noop().clone())) }
    }

    /// Passes each report to `note`, until there are no more or one makes no sense, which `note` says with `false`.
    pub async fn follow(&self, mut note: impl FnMut(Activity) -> bool) -> Result<(), Error> {
        while std::future::poll_fn(|context| self.take(Some(context.waker()), &mut note)).await? {
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Passes on those that have arrived, ahead of [`Self::follow`].
    pub fn catch_up(&self, mut note: impl FnMut(Activity) -> bool) {
        (0..=WINDOW / BATCH).all(|_| matches!(self.take(None, &mut note), Poll::Ready(Ok(true))));
    }

    /// Tells the monitor whether to allow what it would report.
    pub fn allow(&self, is_allowed: bool) {
        // Only a monitor that has stopped reading has no room.
        let _ = self.channel.poll_send(&Context::from_waker(Waker::noop()), &[is_allowed.into()]);
    }

    /// `false` means that there will be no more.
    fn take(
        &self,
        waker: Option<&Waker>,
        note: &mut impl FnMut(Activity) -> bool,
    ) -> Poll<Result<bool, Error>> {
        let (unread, last_waker) = &mut *lock(&self.inbox);
        waker.into_iter().for_each(|waker| last_waker.clone_from(waker));
        // Nonsense is left in place, so that the follower comes upon it too.
        if message::is_whole(unread) || unread.len() > MAX_MESSAGE {
            return Poll::Ready(Err(Error::Nonsense("monitor")));
        }
        let mut batch = [0; BATCH];
        let Ok(length @ 1..) =
            ready!(self.channel.poll_receive(&Context::from_waker(last_waker), &mut batch))
        else {
            return Poll::Ready(Ok(false));
        };
        unread.extend(&batch[..length]);
        let (mut rest, mut noted) = (&unread[..], 0);
        while message::is_whole(rest) && message::receive(&mut rest).is_ok_and(&mut *note) {
            noted = unread.len() - rest.len();
        }
        unread.drain(..noted);
        Poll::Ready(Ok(true))
    }
}
