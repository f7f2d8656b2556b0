//! A monitor's answers, saves, failures, console and requests for layers, as a supervisor gets them.

mod script;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::sync::{Arc, LazyLock};

use rustix::fs::{CWD, Mode, mkfifoat};
use script::{ACTIVITY, AGENT, CONTROL, calls, last_words};
use thawbox_fuzz_kit::{Input, Scratch, assert_printable, confined, reached};
use thawbox_machine::{After, Console, Error, Identity, Machine, MemoryLayer, Platform, Snapshot, unblock};
use thawbox_protocol::agent::Op;
use thawbox_protocol::monitor::{Activity, Answer, Preload};
use thawbox_snapshot::{Layer, Manifest, PAGE, Partial, Shape, Stack};
use thawbox_store::{Blobs, Cache};

use crate::snapshot::{Forgery, PAGES, Stored};

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/messages/monitor/stand-in");
const BYTES: u64 = PAGES * PAGE as u64;

/// Restores a snapshot with a monitor that says anything, and then asks it for one thing.
pub fn monitor(data: &[u8]) {
    confined(&[], |scratch| {
        let (mut input, blobs) = (Input::new(data), Blobs::new(scratch.path("blobs")));
        let (snapshot, fifo) = (snapshot(&scratch, &blobs), scratch.path("monitor.fifo"));
        let platform = Platform {
            cache: Cache::new(scratch.path("cache")),
            monitor: scratch.path("monitor"),
            emulator: None,
            jail: Default::default(),
            progress: Arc::new(|_| {}),
        };
        symlink(STAND_IN, &platform.monitor).unwrap();
        mkfifoat(CWD, &fifo, Mode::RWXU).unwrap();
        super::block_on(async {
            let (identity, console) = (Identity::default(), Console::default());
            let restore = snapshot.restore(&platform, None, Preload::Record, &identity, &console);
            let greet = unblock(move || {
                let started = thawbox_protocol::message::encode(&Answer::Started {
                    backend: None,
                    missing: Vec::new(),
                })
                .unwrap();
                let mut mouth = File::create(fifo).unwrap();
                mouth.write_all(&script::data(CONTROL, &started)).map(|()| mouth).unwrap()
            });
            let (machine, mouth) = tokio::try_join!(restore, async { Ok(greet.await) }).unwrap();
            let said = calls(snapshot.manifest.memory[0], &mut input);
            if let Err(error) = ask(&machine, mouth, said, &blobs, &mut input).await {
                check_error(&error);
            }
            check_error(&machine.monitor.stopped().await);
        });
        let mut names = fs::read_dir(blobs.folder()).unwrap().map(|entry| entry.unwrap().file_name());
        assert!(!names.any(|name| name.as_encoded_bytes().starts_with(b".")), "a draft is left");
    });
}

/// One whose memory has yet to arrive, so that its monitor can ask for it.
fn snapshot(scratch: &Scratch, blobs: &Blobs) -> Snapshot {
    static LAYER: LazyLock<Forgery> = LazyLock::new(Forgery::full);
    let partial =
        Partial::open(&scratch.path("partial"), LAYER.name, BYTES, Box::new(Stored::new(&LAYER.file)));
    let image = blobs.add(blobs.draft().unwrap()).unwrap();
    let manifest = Manifest {
        shape: Shape { cpus: 1, memory: BYTES, disk: BYTES },
        image: image.digest,
        memory: vec![LAYER.name],
        disk: Vec::new(),
        machine: Vec::new(),
        agent_version: 1,
        working_sets: Vec::new(),
    };
    let memory = vec![MemoryLayer::Partial(Arc::new(partial.unwrap()))];
    Snapshot::of(manifest, Arc::new(image), memory, Vec::new()).unwrap()
}

/// The monitor says `said` and then its answer, and exits once the question is done with or the link has ended.
async fn ask(
    machine: &Machine,
    mut mouth: File,
    mut said: Vec<u8>,
    blobs: &Blobs,
    input: &mut Input<'_>,
) -> Result<(), Error> {
    let question = input.below(8);
    said.extend(match question {
        0 => {
            let reply = super::agent::reply(input);
            last_words(AGENT, &input.message(&reply))
        }
        1..=3 => last_words(CONTROL, &script::answer(input)),
        4 => last_words(ACTIVITY, &script::activity(input)),
        _ => last_words(CONTROL, &script::save(input)),
    });
    let asking = async {
        let outcome = match question {
            0 => machine.ask(Op::Ping).await.map(drop),
            1 => machine.monitor.counters().await.map(drop),
            2 => machine.working_set("").await.map(|set| assert!(set.read.count() <= set.read.end())),
            3 => machine.monitor.usage().await.map(drop),
            4 => {
                let note = |activity: Activity| {
                    reached("activity");
                    !activity.share.is_empty()
                };
                machine.monitor.reports.follow(note).await
            }
            _ => machine.save(blobs, After::Resume).await.map(|child| check_save(&child.manifest, blobs)),
        };
        machine.monitor.kill();
        outcome
    };
    let speaking = async {
        let mouth = unblock(move || (mouth.write_all(&said), mouth)).await;
        // Only a save writes to the monitor again after it has begun to answer.
        while question > 4 && machine.monitor.accept().await.is_some() {}
        drop(mouth);
    };
    tokio::join!(asking, speaking).0
}

fn check_save(manifest: &Manifest, blobs: &Blobs) {
    for layers in [&manifest.memory, &manifest.disk] {
        let opened = layers.iter().map(|digest| Layer::open_checked(blobs, digest).unwrap());
        let verified = opened.inspect(|blob| Layer::verify(blob).unwrap());
        let stored = Stack::of(verified.map(Layer::File).collect()).stored().unwrap();
        assert!(stored.end() <= PAGES, "a save holds pages that its machine does not have");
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
    thawbox_fuzz_kit::check_seeds(monitor, 400, &["stored save", "reported failure", "activity"]);
}
