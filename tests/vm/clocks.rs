//! A guest's clocks, as time passes and across a restore.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use thawbox_bench::elf;
use thawbox_sandbox::{Accel, CpuBaseline};
use thawbox_snapshot::VmSize;
use thawbox_store::Cache;
use thawbox_supervisor::Node;
use thawbox_vmm_client::{BootSpec, Console, InstanceConfig, Preload, SaveKind};

use crate::harness::{Host, MIB, SMALL, eventually};

#[test]
fn a_wall_clock_that_has_strayed_is_put_right() {
    let host = Host::new();
    let [fast, slow] = ["+1 hour", "-1 hour"].map(|change| {
        let vm = host.create(SMALL);
        vm.sh(&format!("sudo date --set '{change}'"));
        vm
    });
    for vm in [fast, slow] {
        eventually("the clock is right again", || {
            std::thread::sleep(Duration::from_secs(2));
            vm.sh("date +%s").trim().parse::<u64>().unwrap().abs_diff(UNIX_EPOCH.elapsed().unwrap().as_secs())
                < 600
        });
    }
}

/// Before Linux 6.7, KVM ignores a restored TSC that has run for less than a second. No Linux boots that quickly under
/// emulation, so this guest is a few instructions, which print a line every 2^27 cycles or so and stop if the TSC goes back.
#[tokio::test]
async fn a_young_guests_tsc_does_not_go_back() {
    const WATCHER: &[&[u8]] = &[
        b"\x0f\x31\x48\xc1\xe2\x20\x48\x09\xd0", // again: rdtsc; shl rdx, 32; or rax, rdx
        b"\x48\x39\xd8\x72\x15",                 // cmp rax, rbx; jb back
        b"\x48\x93\x48\x31\xd8\x48\xc1\xe8\x1b", // xchg rax, rbx; xor rax, rbx; shr rax, 27
        b"\x74\xe7\x66\xba\xf8\x03\xb0\x0a\xee", // jz again; mov dx, 0x3f8; mov al, '\n'; out dx, al
        b"\x90\xeb\xdd",                         // nop; jmp again
        b"\xb0\xfe\xe6\x64",                     // back: reset the machine
    ];
    let host = Host::new();
    let mut node =
        Node::with_programs_in(std::path::Path::new(env!("CARGO_BIN_EXE_thawbox")).parent().unwrap())
            .unwrap();
    node.cache = Cache::new(host.cache_home().join("thawbox"));
    let launcher = node.launcher(node.choose_accel(Accel::Auto).unwrap()).unwrap();
    let blob = |name, content: &[u8]| {
        host.write(name, content);
        Arc::new(node.cache.copy_of(&host.path(name)).unwrap())
    };
    let spec = BootSpec {
        size: VmSize { cpus: 1, memory: 64 * MIB, disk: 16 * MIB },
        cpu_baseline: CpuBaseline::Host,
        kernel: blob("kernel", &elf(&WATCHER.concat())),
        image: blob("image", &vec![0; 2 * MIB as usize]),
        arguments: String::new(),
        boot_timeout: Duration::from_secs(240),
    };
    let console = |name| Console::writing_to(std::fs::File::create(host.path(name)).unwrap());
    let await_lines = async |name, vm: &thawbox_vmm_client::Vm| {
        while host.read(name).len() < 8 {
            assert!(vm.monitor.is_running(), "{}", vm.monitor.stopped().await);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let instance = InstanceConfig::default();
    let original = spec.power_on(&launcher, &instance, &console("before")).await.unwrap();
    await_lines("before", &original).await;
    let snapshot = original.save(&node.cache.blobs(), SaveKind::Pause).await.unwrap();
    let copy =
        snapshot.restore(&launcher, None, Preload::Record, &instance, &console("after")).await.unwrap();
    await_lines("after", &copy).await;
}
