//! x86-64, entered in 64-bit mode, with an MP table. There is no firmware, ACPI, PCI or PIT.

pub mod boot;
pub mod chipset;
mod cpuid;
mod features;
pub mod io_apic;
pub mod layout;
pub mod ports;
pub mod seccomp;
pub mod vcpu;
