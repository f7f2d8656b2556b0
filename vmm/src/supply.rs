//! Memory layers that the supervisor supplies, since they are not files on this host.

use std::cell::RefCell;
use std::io::{self, Read};
use std::sync::{Arc, Mutex};

use thawbox_protocol::link::{Channel, Link};
use thawbox_protocol::monitor::{CHUNKS_AT_ONCE, MemoryLayer, SUPPLY_PORT, Supply, Want};
use thawbox_protocol::{lock, message};
use thawbox_snapshot::{CHUNK, Layer, Pages, Stack, Supplier};
use thawbox_store::Digest;

use crate::error::{Error, HostContext};

/// So many runs fit in a message.
const RUNS_AT_ONCE: usize = 1 << 16;

/// Opens a snapshot's memory.
pub fn stack(layers: &[MemoryLayer], link: &Link) -> Result<Stack, Error> {
    let mut shared = None;
    let open = |layer: &MemoryLayer| match layer {
        MemoryLayer::File(path) => Ok(Layer::open(path.as_ref())?),
        MemoryLayer::Supplied(digest) => {
            let channel = match &shared {
                Some(channel) => channel,
                None => shared.insert(Arc::new(Mutex::new(link.open(SUPPLY_PORT).host("ask for memory")?))),
            };
            let supplier =
                Supervisor { layer: *digest, channel: Arc::clone(channel), recent: RefCell::default() };
            Ok(Layer::Supplied(Digest(*digest), Box::new(supplier)))
        }
    };
    Ok(Stack::of(layers.iter().map(open).collect::<Result<_, Error>>()?))
}

/// A fault waits for its answer, so no thread may touch guest memory while it is inside the link.
struct Supervisor {
    layer: [u8; 32],
    channel: Arc<Mutex<Channel>>,
    /// The latest answers. A group of pages that is served at once can span two.
    recent: RefCell<[Option<Chunks>; 2]>,
}

/// The number of the first, and their bytes.
type Chunks = (u64, Vec<u8>);

impl Supervisor {
    fn ask(&self, want: Want) -> Result<Vec<u8>, thawbox_snapshot::Error> {
        let channel = lock(&self.channel);
        let exchange = |mut channel: &Channel| {
            message::send(&mut channel, &(self.layer, want))?;
            let length = message::receive::<Supply>(&mut channel)?.map_err(io::Error::other)?;
            let mut bytes = vec![0; length as usize];
            channel.read_exact(&mut bytes).map(|()| bytes)
        };
        exchange(&channel)
            .map_err(|cause| thawbox_snapshot::Error::Memory("get the snapshot's memory", cause))
    }
}

impl Supplier for Supervisor {
    fn index(&self) -> Result<Vec<u8>, thawbox_snapshot::Error> {
        self.ask(Want::Index)
    }

    fn chunk(&self, number: u64) -> Result<Vec<u8>, thawbox_snapshot::Error> {
        let (first, mut recent) = (number - number % CHUNKS_AT_ONCE, self.recent.borrow_mut());
        let pick = |(_, chunks): &Chunks| {
            chunks.chunks(CHUNK).nth((number - first) as usize).unwrap_or_default().to_vec()
        };
        if let Some(answer) = recent.iter().flatten().find(|answer| answer.0 == first) {
            return Ok(pick(answer));
        }
        recent.swap(0, 1);
        Ok(pick(recent[0].insert((first, self.ask(Want::Chunks(first))?))))
    }

    fn expect(&self, chunks: &Pages) -> Result<(), thawbox_snapshot::Error> {
        let runs: Vec<_> = chunks.runs().collect();
        runs.chunks(RUNS_AT_ONCE).try_for_each(|runs| self.ask(Want::Soon(runs.into())).map(drop))
    }
}
