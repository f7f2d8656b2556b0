//! All that depends on the CPU's architecture. Another one would provide the names that are listed here.

#[cfg(not(target_arch = "x86_64"))]
compile_error!("the monitor runs only on x86-64");

mod x86_64;

pub use x86_64::boot::{BootFiles, load_linux};
pub use x86_64::chipset::{ChipsetState, advance_clock, prepare_vm};
pub use x86_64::io_apic::IoApic;
pub use x86_64::vcpu::{VcpuState, expire_timer, notify_paused, reset as reset_vcpus};
pub use x86_64::{layout, ports, seccomp};
