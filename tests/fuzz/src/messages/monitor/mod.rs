//! A monitor's answers, saves, failures, console and requests for pages, as a supervisor gets them.

mod script;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::sync::{Arc, LazyLock};

use rustix::fs::{CWD, Mode, mkfifoat};
use script::{ACTIVITY, AGENT, CONTROL, calls, whole_stream};
use thawbox_chain::{PartialLayer, StoredLayer};
use thawbox_guest_protocol::agent::Op;
use thawbox_protocol::monitor::{Activity, Answer};
use thawbox_snapshot::{Layer, LayerStack, Manifest, PAGE, VmSize};
use thawbox_store::{Blobs, Cache};
use thawbox_test_support::{Input, Scratch, assert_printable, confined, reached};
use thawbox_vmm_client::{
    Console, Error, InstanceConfig, MonitorLauncher, NativeHost, Preload, SaveKind, Snapshot, Vm,
    spawn_blocking,
};

use crate::snapshot::{Forgery, PAGES, Stored};

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/messages/monitor/stand-in");
const BYTES: u64 = PAGES * PAGE as u64;

/// Restores a snapshot with a monitor that says anything, and then asks it for one thing.
pub fn monitor(data: &[u8]) {
    confined(&[], |scratch| {
        let mut input = Input::new(data);
        let blobs = Blobs::new(scratch.path("blobs"));
        let snapshot = snapshot(&scratch, &blobs);
        let fifo = scratch.path("monitor.fifo");
        let launcher = MonitorLauncher {
            cache: Cache::new(scratch.path("cache")),
            monitor: scratch.path("monitor"),
            host: Arc::new(NativeHost),
            jail: Default::default(),
            progress: Arc::new(|_| {}),
            fence: None,
        };
        symlink(STAND_IN, &launcher.monitor).unwrap();
        mkfifoat(CWD, &fifo, Mode::RWXU).unwrap();
        super::block_on(async {
            let instance = InstanceConfig::default();
            let console = Console::default();
            let restore = snapshot.restore(&launcher, None, Preload::Record, &instance, &console);
            let start = spawn_blocking(move || {
                let started = thawbox_protocol::message::encode(&Answer::Started {
                    backend: None,
                    missing: Vec::new(),
                })
                .unwrap();
                let mut output = File::create(fifo).unwrap();
                output.write_all(&script::data(CONTROL, &started)).map(|()| output).unwrap()
            });
            let (vm, output) = tokio::try_join!(restore, async { Ok(start.await) }).unwrap();
            let frames = calls(&mut input);
            if let Err(error) = ask(&vm, output, frames, &blobs, &mut input).await {
                check_error(&error);
            }
            check_error(&vm.monitor.stopped().await);
        });
        let mut names = fs::read_dir(blobs.folder()).unwrap().map(|entry| entry.unwrap().file_name());
        assert!(!names.any(|name| name.as_encoded_bytes().starts_with(b".")), "a draft is left");
    });
}

/// One whose memory has yet to arrive, so that its monitor can ask for it.
fn snapshot(scratch: &Scratch, blobs: &Blobs) -> Snapshot {
    static LAYER: LazyLock<Forgery> = LazyLock::new(Forgery::full);
    let partial =
        PartialLayer::open(&scratch.path("partial"), LAYER.name, BYTES, Box::new(Stored::new(&LAYER.file)));
    let image = blobs.add(blobs.new_file().unwrap()).unwrap();
    let manifest = Manifest {
        size: VmSize { cpus: 1, memory: *VmSize::MEMORY.start(), disk: BYTES },
        image: image.digest,
        memory: vec![LAYER.name],
        disk: Vec::new(),
        vm_state: Vec::new(),
        agent_version: 1,
        working_sets: Vec::new(),
    };
    let memory = vec![StoredLayer::Partial(Arc::new(partial.unwrap()))];
    Snapshot::of(manifest, Arc::new(image), memory, Vec::new()).unwrap()
}

/// The monitor says `frames` and then its answer, and exits once the question is done with or the mux has ended.
async fn ask(
    vm: &Vm,
    mut output: File,
    mut frames: Vec<u8>,
    blobs: &Blobs,
    input: &mut Input<'_>,
) -> Result<(), Error> {
    let question = input.below(8);
    frames.extend(match question {
        0 => {
            let reply = super::agent::reply(input);
            whole_stream(AGENT, &input.message(&reply))
        }
        1..=3 => whole_stream(CONTROL, &script::answer(input)),
        4 => whole_stream(ACTIVITY, &script::activity(input)),
        _ => whole_stream(CONTROL, &script::save(input)),
    });
    let asking = async {
        let outcome = match question {
            0 => vm.ask(Op::Ping).await.map(drop),
            1 => vm.monitor.counters().await.map(drop),
            2 => vm.working_set("").await.map(|set| assert!(set.read.count() <= set.read.end())),
            3 => vm.monitor.usage().await.map(drop),
            4 => {
                let note = |activity: Activity| {
                    reached("activity");
                    !activity.volume.is_empty()
                };
                vm.monitor.volume_events.follow(note).await
            }
            _ => vm.save(blobs, SaveKind::Snapshot).await.map(|child| check_save(&child.manifest, blobs)),
        };
        vm.monitor.kill();
        outcome
    };
    let speaking = async {
        let output = spawn_blocking(move || (output.write_all(&frames), output)).await;
        // Only a save writes to the monitor again after it has begun to answer.
        while question > 4 && vm.monitor.accept().await.is_some() {}
        drop(output);
    };
    tokio::join!(asking, speaking).0
}

fn check_save(manifest: &Manifest, blobs: &Blobs) {
    for (layers, bytes) in [(&manifest.memory, manifest.size.memory), (&manifest.disk, BYTES)] {
        let opened = layers.iter().map(|digest| Layer::open_checked(blobs, digest).unwrap());
        let verified = opened.inspect(|blob| Layer::verify(blob).unwrap());
        let stored = LayerStack::of(verified.collect()).stored().unwrap();
        assert!(stored.end() <= bytes / PAGE as u64, "a save holds pages that its VM does not have");
    }
    reached(if manifest.memory.len() + manifest.disk.len() > 1 { "stored save" } else { "empty save" });
}

/// The only line breaks are those that set off the console's lines.
fn check_error(error: &Error) {
    assert_printable(&error.to_string().replace("\n  | ", ""));
    if error.is_bad_snapshot() {
        reached("reported failure");
    }
}

#[test]
fn seeded() {
    thawbox_test_support::check_seeds(monitor, 400, &["stored save", "reported failure", "activity"]);
}
