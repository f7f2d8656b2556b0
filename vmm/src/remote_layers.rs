//! Memory layers that the supervisor serves, since they are not files on this host.

use std::cell::RefCell;
use std::io::{self, Read};
use std::sync::{Arc, Mutex};

use thawbox_protocol::monitor::{CHUNKS_AT_ONCE, LAYER_PORT, LayerRequest, LayerResponse, MemoryLayer};
use thawbox_protocol::mux::{Channel, Mux};
use thawbox_protocol::{lock, message};
use thawbox_snapshot::{CHUNK, ChunkSource, Layer, LayerStack, Pages};
use thawbox_store::Digest;

use crate::error::{Error, HostContext};

/// This many runs fit in a message.
const RUNS_AT_ONCE: usize = 1 << 16;

/// Opens a snapshot's memory.
pub fn open_stack(layers: &[MemoryLayer], mux: &Mux) -> Result<LayerStack, Error> {
    let mut shared = None;
    let open = |layer: &MemoryLayer| match layer {
        MemoryLayer::File(path) => Ok(Layer::open(path.as_ref())?),
        MemoryLayer::Remote(digest) => {
            let channel = match &shared {
                Some(channel) => channel,
                None => shared.insert(Arc::new(Mutex::new(mux.open(LAYER_PORT).host("ask for memory")?))),
            };
            let source =
                RemoteLayer { layer: *digest, channel: Arc::clone(channel), recent: RefCell::default() };
            Ok(Layer::Remote(Digest(*digest), Box::new(source)))
        }
    };
    Ok(LayerStack::of(layers.iter().map(open).collect::<Result<_, Error>>()?))
}

/// A fault waits for its answer, so no thread may touch guest memory while it is inside the mux.
struct RemoteLayer {
    layer: [u8; 32],
    channel: Arc<Mutex<Channel>>,
    /// The latest answers. A group of pages that is served at once can span two.
    recent: RefCell<[Option<Chunks>; 2]>,
}

/// The number of the first, and their bytes.
type Chunks = (u64, Vec<u8>);

impl RemoteLayer {
    fn ask(&self, request: LayerRequest) -> Result<Vec<u8>, thawbox_snapshot::Error> {
        let channel = lock(&self.channel);
        let exchange = |mut channel: &Channel| {
            message::send(&mut channel, &(self.layer, request))?;
            let length = message::receive::<LayerResponse>(&mut channel)?.map_err(io::Error::other)?;
            let mut bytes = vec![0; length as usize];
            channel.read_exact(&mut bytes).map(|()| bytes)
        };
        exchange(&channel).map_err(|cause| thawbox_snapshot::Error::Transfer {
            action: "get",
            what: "the snapshot's memory".into(),
            cause: cause.into(),
        })
    }
}

impl ChunkSource for RemoteLayer {
    fn index(&self) -> Result<Vec<u8>, thawbox_snapshot::Error> {
        self.ask(LayerRequest::Index)
    }

    fn chunk(&self, number: u64) -> Result<Vec<u8>, thawbox_snapshot::Error> {
        let first = number - number % CHUNKS_AT_ONCE;
        let mut recent = self.recent.borrow_mut();
        let pick = |(_, chunks): &Chunks| {
            chunks.chunks(CHUNK).nth((number - first) as usize).unwrap_or_default().to_vec()
        };
        if let Some(answer) = recent.iter().flatten().find(|answer| answer.0 == first) {
            return Ok(pick(answer));
        }
        recent.swap(0, 1);
        Ok(pick(recent[0].insert((first, self.ask(LayerRequest::Chunks(first))?))))
    }

    fn prefetch(&self, chunks: &Pages) -> Result<(), thawbox_snapshot::Error> {
        let runs: Vec<_> = chunks.runs().collect();
        runs.chunks(RUNS_AT_ONCE).try_for_each(|runs| self.ask(LayerRequest::Soon(runs.into())).map(drop))
    }
}
