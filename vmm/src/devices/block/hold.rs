//! Tells the supervisor what the disk is waiting for.

use std::task::{Context, Poll};

use thawbox_protocol::message;
use thawbox_protocol::monitor::{DISK_HOLD_PORT, DiskHold};
use thawbox_protocol::mux::{Channel, Mux};

use crate::error::{Error, HostContext};

/// The monitor's end of [`DISK_HOLD_PORT`].
pub struct HoldReporter {
    mux: Mux,
    /// It is opened at the first hold.
    channel: Option<Channel>,
    reported: DiskHold,
}

impl HoldReporter {
    pub fn new(mux: Mux) -> Self {
        Self { mux, channel: None, reported: None }
    }

    /// Reports `hold` if it has changed. While it lasts, `context` is woken whenever the request is to be tried again.
    pub fn report(&mut self, hold: DiskHold, context: &Context) -> Result<(), Error> {
        const ACTION: &str = "report that the disk is held";
        if hold != self.reported {
            let channel =
                self.channel.take().map_or_else(|| self.mux.open(DISK_HOLD_PORT), Ok).host(ACTION)?;
            message::send(&mut &channel, &hold).host(ACTION)?;
            self.channel = Some(channel);
            self.reported = hold;
        }
        if let (Some(channel), Some(_)) = (&self.channel, hold) {
            while let Poll::Ready(Ok(1..)) = channel.poll_receive(context, &mut [0; 64]) {}
        }
        Ok(())
    }
}
