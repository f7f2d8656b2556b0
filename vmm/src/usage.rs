//! The monitor's use of CPU, memory and disk, as the host measures it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use thawbox_protocol::monitor::Usage;

use crate::arch::layout::PAGE_BYTES;
use crate::devices::Devices;
use crate::error::{Error, HostContext};

/// `/proc/self/statm`, which a jailed monitor could not open.
pub struct UsageReader(File);

impl UsageReader {
    pub fn open() -> Result<Self, Error> {
        File::open("/proc/self/statm").map(Self).host("open /proc/self/statm")
    }

    pub fn read(&self, devices: &Devices) -> Result<Usage, Error> {
        let mut line = [0; 256];
        let length = self.0.read_at(&mut line, 0).host("read /proc/self/statm")?;
        let line = String::from_utf8_lossy(&line[..length]);
        // After the size come the pages that are resident, and those of them that belong to files.
        let mut pages = line.split(' ').skip(1).map(|count| count.parse::<u64>().unwrap_or(0));
        let [resident, shared] = [(); 2].map(|()| pages.next().unwrap_or(0));
        let cpu = processor_time();
        let mut usage = Usage {
            pid: std::process::id(),
            cpu,
            memory: resident.saturating_sub(shared) * PAGE_BYTES,
            ..Usage::default()
        };
        devices.measure(&mut usage);
        Ok(usage)
    }
}

#[expect(
    unsafe_code,
    reason = "rustix would first look for the vDSO, with a call that the jail does not allow"
)]
fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is what it fills in. This clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
