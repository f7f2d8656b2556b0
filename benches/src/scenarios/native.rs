//! A monitor's own share of a restore, from its spawn to the guest's first output, and of a save.
//!
//! The guests are a few instructions, so they also run on a `/dev/kvm` that cannot boot Linux.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use thawbox_protocol::monitor::Job;
use thawbox_sandbox::{Accel, Host};
use thawbox_snapshot::VmSize;
use thawbox_store::{AtomicFile, Blobs, Cache, IoContext};
use thawbox_vmm_client::{
    BootSpec, Console, InstanceConfig, Monitor, MonitorLauncher, Preload, SaveKind, Snapshot, Vm,
};

use crate::firecracker::ProbePeer;
use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::{Error, Plan, Row, Scenario};

const VM_SIZE: VmSize = VmSize { cpus: 1, memory: 256 << 20, disk: 16 << 20 };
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
const TIMEOUT: Duration = Duration::from_secs(30);
/// The times are short, so this many samples are taken for each of the plan's runs.
const SAMPLES_PER_RUN: usize = 5;

/// Why this machine has no `/dev/kvm` for the probe, if it has none.
pub async fn kvm_unavailable_reason(host: &Host) -> Option<Error> {
    let probe = async { Ok(Monitor::run_oneshot(&host.as_ref().launcher(Accel::Kvm)?, &Job::Probe).await?) };
    probe.await.err()
}

pub async fn measure(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let mut launcher = host.as_ref().launcher(Accel::Kvm)?;
    let folder = super::scratch_folder(host)?;
    launcher.cache = Cache::new(folder.path().join("cache"));
    let blob = |name, content: &[u8]| {
        let path = folder.path().join(name);
        fs::write(&path, content)
            .io_context("write", &path)
            .and_then(|()| launcher.cache.copy_of(&path))
            .map(Arc::new)
    };
    let kernel = blob("kernel", &elf(TALKER))?;
    let image = blob("image", &vec![0; IMAGE_BYTES])?;
    let boot_spec = BootSpec {
        size: VM_SIZE,
        cpu_baseline: Default::default(),
        kernel,
        image,
        arguments: String::new(),
        boot_timeout: TIMEOUT,
    };
    let dirtier = BootSpec { kernel: blob("dirtier", &elf(DIRTIER))?, ..boot_spec.clone() };
    let snapshot = prepare(&launcher, &boot_spec).await?;
    let peer = match &plan.firecracker {
        Some(program) => Some(ProbePeer::prepare(program, &boot_spec, folder.path()).await?),
        None => None,
    };

    let mut rounds = Rounds::default();
    rounds.add((Scenario::Native, Subject::Thawbox, CASE), Unit::Milliseconds, || async {
        let began = Instant::now();
        let preload = Preload::For { command: Default::default(), with_mounts: false };
        let vm = restore(&launcher, &snapshot, preload).await?;
        let sample = Sample::time(began.elapsed(), &[]);
        vm.monitor.kill();
        vm.monitor.stopped().await;
        Ok([sample])
    });
    if let Some(peer) = &peer {
        rounds
            .add((Scenario::Native, Subject::Firecracker, CASE), Unit::Milliseconds, || peer.time_restore());
    }
    let rows = rounds.run(plan.runs * SAMPLES_PER_RUN, &*launcher.progress).await;
    Snapshot::evict(&snapshot.manifest.memory, &launcher).await?;

    let mut saves = Rounds::default();
    let row = |subject| (Scenario::Native, subject, SAVE_CASE);
    saves.add(row(Subject::Thawbox), Unit::Milliseconds, || time_save(&launcher, &dirtier, folder.path()));
    if let Some(peer) = &peer {
        saves.add(row(Subject::Firecracker), Unit::Milliseconds, || peer.time_diff(&dirtier));
    }
    Ok([rows?, saves.run(plan.runs, &|_| {}).await?].concat())
}

/// Times a save into a new folder, until the layers and a record are synced.
async fn time_save(
    launcher: &MonitorLauncher,
    boot_spec: &BootSpec,
    parent: &Path,
) -> Result<[Sample; 1], Error> {
    let folder = TempDir::new_in(parent).io_context("create a folder in", parent)?;
    let vm = boot_spec.power_on(launcher, &InstanceConfig::default(), &Console::default()).await?;
    vm.monitor.wait_for_console(TIMEOUT).await?;
    let began = Instant::now();
    let snapshot = vm.save(&Blobs::new(folder.path().into()), SaveKind::Snapshot).await?;
    AtomicFile::write_whole(&folder.path().join("record"), &snapshot.manifest.encode())?;
    let sample = Sample::time(began.elapsed(), &[]);
    vm.monitor.kill();
    vm.monitor.stopped().await;
    Ok([sample])
}

/// Saves the probe and records its working set, as for a base snapshot.
async fn prepare(launcher: &MonitorLauncher, boot_spec: &BootSpec) -> Result<Snapshot, Error> {
    let original = boot_spec.power_on(launcher, &InstanceConfig::default(), &Console::default()).await?;
    original.monitor.wait_for_console(TIMEOUT).await?;
    let mut snapshot = original.save(&launcher.cache.blobs(), SaveKind::Pause).await?.into_base();
    drop(original);
    let working_set = restore(launcher, &snapshot, Preload::Record).await?.working_set("").await?;
    snapshot.manifest.working_sets.push(working_set);
    Ok(snapshot)
}

async fn restore(launcher: &MonitorLauncher, snapshot: &Snapshot, preload: Preload) -> Result<Vm, Error> {
    let vm =
        snapshot.restore(launcher, None, preload, &InstanceConfig::default(), &Console::default()).await?;
    vm.monitor.wait_for_console(TIMEOUT).await?;
    Ok(vm)
}

/// An ELF file with one segment, which holds `code`.
pub fn elf(code: &[u8]) -> Vec<u8> {
    const HEADER: u16 = 64;
    const SEGMENT: u16 = 56;
    const ET_EXEC: u16 = 2;
    const EM_X86_64: u16 = 62;
    const PT_LOAD: u32 = 1;
    const READ_AND_EXECUTE: u32 = 5;
    let offset = u64::from(HEADER + SEGMENT);
    let length = code.len() as u64;
    [
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"[..],
        [ET_EXEC, EM_X86_64, 1, 0].map(u16::to_le_bytes).as_flattened(),
        [LOAD_ADDRESS, HEADER.into(), 0].map(u64::to_le_bytes).as_flattened(),
        [0, 0, HEADER, SEGMENT, 1, 0, 0, 0].map(u16::to_le_bytes).as_flattened(),
        [PT_LOAD, READ_AND_EXECUTE].map(u32::to_le_bytes).as_flattened(),
        [offset, LOAD_ADDRESS, LOAD_ADDRESS, length, length, 1].map(u64::to_le_bytes).as_flattened(),
        code,
    ]
    .concat()
}
