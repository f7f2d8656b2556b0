//! A monitor's own share of a restore, from its spawn to the guest's first output, and of a save.
//!
//! The guests are a few instructions, so they also run on a `/dev/kvm` that cannot boot Linux.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use thawbox_machine::{After, Blueprint, Console, Identity, Machine, Monitor, Platform, Snapshot};
use thawbox_protocol::monitor::{Job, Preload};
use thawbox_sandbox::{Accel, Host};
use thawbox_snapshot::Shape;
use thawbox_store::{Blobs, Cache, Draft, IoContext};

use crate::firecracker::ProbePeer;
use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::{Error, Plan, Row, Scenario};

const SHAPE: Shape = Shape { cpus: 1, memory: 256 << 20, disk: 16 << 20 };
const CASE: &str = "restore";
const SAVE_CASE: &str = "save, 32 MiB dirtied";
/// `mov dx, 0x3f8; mov al, '\n'; again: out dx, al; jmp again`
const TALKER: &[u8] = b"\x66\xba\xf8\x03\xb0\x0a\xee\xeb\xfd";
/// `mov edi, 32 MiB; again: mov [rdi], edi; add edi, 4096; cmp edi, 64 MiB; jb again`,
/// and then `mov dx, 0x3f8; mov al, '\n'; out dx, al; hlt`
const DIRTIER: &[u8] = b"\xbf\0\0\0\x02\x89\x3f\x81\xc7\0\x10\0\0\x81\xff\0\0\0\x04\x72\xf0\
    \x66\xba\xf8\x03\xb0\x0a\xee\xf4";
const LOAD_ADDRESS: u64 = 16 << 20;
/// The least that a monitor accepts.
const IMAGE_BYTES: usize = 2 << 20;
const PATIENCE: Duration = Duration::from_secs(30);
/// The times are short, so this many samples are taken for each of the plan's runs.
const SAMPLES_PER_RUN: usize = 5;

/// Why this machine has no `/dev/kvm` for the probe, if it has none.
pub async fn refusal(host: &Host) -> Option<Error> {
    let probe = async { Ok(Monitor::errand(&host.platform(Accel::Kvm)?, &Job::Probe).await?) };
    probe.await.err()
}

pub async fn measure(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let mut platform = host.platform(Accel::Kvm)?;
    let folder = super::work_folder(&platform)?;
    platform.cache = Cache::new(folder.path().join("cache"));
    let blob = |name, content: &[u8]| {
        let path = folder.path().join(name);
        fs::write(&path, content)
            .doing("write", &path)
            .and_then(|()| platform.cache.copy_of(&path))
            .map(Arc::new)
    };
    let (kernel, image) = (blob("kernel", &elf(TALKER))?, blob("image", &vec![0; IMAGE_BYTES])?);
    let blueprint = Blueprint { shape: SHAPE, kernel, image, arguments: String::new(), patience: PATIENCE };
    let dirtier = Blueprint { kernel: blob("dirtier", &elf(DIRTIER))?, ..blueprint.clone() };
    let snapshot = prepare(&platform, &blueprint).await?;
    let peer = match &plan.firecracker {
        Some(program) => Some(ProbePeer::prepare(program, &blueprint, folder.path()).await?),
        None => None,
    };

    let mut rounds = Rounds::default();
    rounds.add((Scenario::Native, Subject::Thawbox, CASE), Unit::Milliseconds, || async {
        let began = Instant::now();
        let machine = restore(&platform, &snapshot, Preload::For(String::new())).await?;
        let sample = Sample::time(began.elapsed(), &[]);
        machine.monitor.kill();
        machine.monitor.stopped().await;
        Ok([sample])
    });
    if let Some(peer) = &peer {
        rounds
            .add((Scenario::Native, Subject::Firecracker, CASE), Unit::Milliseconds, || peer.time_restore());
    }
    let rows = rounds.run(plan.runs * SAMPLES_PER_RUN, &*platform.progress).await;
    Monitor::errand(&platform, &Job::Unstage(snapshot.manifest.encode().into())).await?;

    let mut saves = Rounds::default();
    let row = |subject| (Scenario::Native, subject, SAVE_CASE);
    saves.add(row(Subject::Thawbox), Unit::Milliseconds, || time_save(&platform, &dirtier, folder.path()));
    if let Some(peer) = &peer {
        saves.add(row(Subject::Firecracker), Unit::Milliseconds, || peer.time_diff(&dirtier));
    }
    Ok([rows?, saves.run(plan.runs, &|_| {}).await?].concat())
}

/// Times a save into a new folder, until the layers and a record are synced.
async fn time_save(platform: &Platform, blueprint: &Blueprint, parent: &Path) -> Result<[Sample; 1], Error> {
    let folder = TempDir::new_in(parent).doing("create a folder in", parent)?;
    let machine = blueprint.power_on(platform, &Identity::default(), &Console::default()).await?;
    machine.monitor.wait_for_console(PATIENCE).await?;
    let began = Instant::now();
    let snapshot = machine.save(&Blobs::new(folder.path().into()), After::Resume).await?;
    Draft::write_whole(&folder.path().join("record"), &snapshot.manifest.encode())?;
    let sample = Sample::time(began.elapsed(), &[]);
    machine.monitor.kill();
    machine.monitor.stopped().await;
    Ok([sample])
}

/// Saves the probe and records its working set, as for a template.
async fn prepare(platform: &Platform, blueprint: &Blueprint) -> Result<Snapshot, Error> {
    let original = blueprint.power_on(platform, &Identity::default(), &Console::default()).await?;
    original.monitor.wait_for_console(PATIENCE).await?;
    let mut snapshot = original.save(&platform.cache.blobs(), After::Stay).await?;
    drop(original);
    let working_set = restore(platform, &snapshot, Preload::Record).await?.working_set("").await?;
    snapshot.manifest.working_sets.push(working_set);
    Ok(snapshot)
}

async fn restore(platform: &Platform, snapshot: &Snapshot, preload: Preload) -> Result<Machine, Error> {
    let machine =
        snapshot.restore(platform, None, preload, &Identity::default(), &Console::default()).await?;
    machine.monitor.wait_for_console(PATIENCE).await?;
    Ok(machine)
}

/// An ELF file with one segment, which holds `code`.
fn elf(code: &[u8]) -> Vec<u8> {
    const HEADER: u16 = 64;
    const SEGMENT: u16 = 56;
    let (executable, x86_64, loadable, readable_code) = (2_u16, 62_u16, 1_u32, 5_u32);
    let (offset, length) = (u64::from(HEADER + SEGMENT), code.len() as u64);
    [
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"[..],
        [executable, x86_64, 1, 0].map(u16::to_le_bytes).as_flattened(),
        [LOAD_ADDRESS, HEADER.into(), 0].map(u64::to_le_bytes).as_flattened(),
        [0, 0, HEADER, SEGMENT, 1, 0, 0, 0].map(u16::to_le_bytes).as_flattened(),
        [loadable, readable_code].map(u32::to_le_bytes).as_flattened(),
        [offset, LOAD_ADDRESS, LOAD_ADDRESS, length, length, 1].map(u64::to_le_bytes).as_flattened(),
        code,
    ]
    .concat()
}
