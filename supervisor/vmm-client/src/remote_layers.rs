//! Answers a monitor that needs part of a layer which has not arrived whole.

use std::io::{self, Write};
use std::sync::Arc;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use thawbox_protocol::message;
use thawbox_protocol::monitor::{CHUNKS_AT_ONCE, LayerRequest, LayerResponse};
use thawbox_protocol::mux::Channel;
use thawbox_snapshot::{ChunkSource, Error, PartialLayer};
use tracing::{Span, debug, warn};

use crate::Hold;

/// How soon a download that has failed is tried again.
const RETRY: Duration = Duration::from_secs(1);

/// Serves `channel` on a thread of its own, until the monitor has gone. If there is no thread, the channel
/// closes, which stops the monitor.
pub(crate) fn serve_layers(channel: Channel, layers: Vec<Arc<PartialLayer>>, hold: Hold) {
    let span = Span::current();
    let serve = move || {
        let _entered = span.enter();
        loop {
            if let Err(error) = answer(&channel, &layers, &hold) {
                debug!(%error, "stopped serving memory layers");
                return;
            }
        }
    };
    if let Err(error) = thread::Builder::new().name("layers".into()).spawn(serve) {
        warn!(%error, "cannot start the thread that serves memory layers");
    }
}

fn answer(mut channel: &Channel, layers: &[Arc<PartialLayer>], hold: &Hold) -> io::Result<()> {
    let (digest, request): ([u8; 32], LayerRequest) = message::receive(&mut channel)?;
    let layer = layers.iter().find(|layer| layer.digest().0 == digest).ok_or(io::ErrorKind::InvalidData)?;
    let outcome = loop {
        match fetch(layer, &request) {
            // An error would end the guest, and with it all that it has done since its start.
            Err(error @ Error::Transfer { .. })
                if channel.poll_closed(&Context::from_waker(Waker::noop())).is_pending() =>
            {
                hold.begin(format!("the sandbox needs more of its memory from the store: {error}"));
                thread::sleep(RETRY);
            }
            outcome => break outcome,
        }
    };
    hold.end();
    let response: LayerResponse =
        outcome.as_ref().map(|bytes| bytes.len() as u64).map_err(ToString::to_string);
    channel.write_all(&[message::encode(&response)?, outcome.unwrap_or_default()].concat())
}

fn fetch(layer: &PartialLayer, request: &LayerRequest) -> Result<Vec<u8>, Error> {
    match request {
        LayerRequest::Index => layer.index(),
        LayerRequest::Chunks(first) => {
            let numbers = *first..layer.chunks().min(first.saturating_add(CHUNKS_AT_ONCE));
            numbers
                .map(|number| layer.chunk(number))
                .collect::<Result<Vec<_>, _>>()
                .map(|chunks| chunks.concat())
        }
        LayerRequest::Soon(chunks) => layer.prefetch(&chunks.clone().into()).map(|()| Vec::new()),
    }
}
