//! Answers a monitor that needs part of a layer which has not arrived whole.

use std::io::{self, Write};
use std::sync::Arc;
use std::thread;

use thawbox_protocol::link::Channel;
use thawbox_protocol::message;
use thawbox_protocol::monitor::{CHUNKS_AT_ONCE, Supply, Want};
use thawbox_snapshot::{Partial, Supplier};

/// Serves `channel` on a thread of its own, until the monitor has gone. If there is no thread, the channel
/// closes, which stops the monitor.
pub(crate) fn supply(channel: Channel, layers: Vec<Arc<Partial>>) {
    let _ = thread::Builder::new()
        .name("supply".into())
        .spawn(move || while answer(&channel, &layers).is_ok() {});
}

fn answer(mut channel: &Channel, layers: &[Arc<Partial>]) -> io::Result<()> {
    let (digest, want): ([u8; 32], Want) = message::receive(&mut channel)?;
    let layer = layers.iter().find(|layer| layer.digest().0 == digest).ok_or(io::ErrorKind::InvalidData)?;
    let outcome = match want {
        Want::Index => layer.index(),
        Want::Chunks(first) => {
            let numbers = first..layer.chunks().min(first.saturating_add(CHUNKS_AT_ONCE));
            numbers
                .map(|number| layer.chunk(number))
                .collect::<Result<Vec<_>, _>>()
                .map(|chunks| chunks.concat())
        }
        Want::Soon(chunks) => layer.expect(&chunks.into()).map(|()| Vec::new()),
    };
    let supply: Supply = outcome.as_ref().map(|bytes| bytes.len() as u64).map_err(ToString::to_string);
    channel.write_all(&[message::encode(&supply)?, outcome.unwrap_or_default()].concat())
}
