//! Runs monitors on this machine's own KVM.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use raw_cpuid::{CpuId, native_cpuid::cpuid_count};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use thawbox_protocol::monitor::Job;
use thawbox_store::{Cache, Digest, IoContext, create_private};
use tokio::net::UnixStream;
use tokio::process::Command;

use crate::launcher::{HostFuture, MonitorHost, MonitorLauncher, SpawnedMonitor};
use crate::{Error, Reporter};

/// This machine. Its monitors are children of this process.
pub struct NativeHost;

impl MonitorHost for NativeHost {
    fn immutable_path(&self, path: &Path) -> PathBuf {
        path.to_owned()
    }

    fn scratch_folder<'a>(&self, cache: &'a Cache) -> &'a Path {
        cache.folder()
    }

    fn cpu_identity<'a>(&'a self, _: &'a Reporter) -> HostFuture<'a, Digest> {
        Box::pin(async { Ok(native_cpu_identity()) })
    }

    fn is_running(&self) -> bool {
        true
    }

    fn spawn<'a>(&'a self, launcher: &'a MonitorLauncher, _: &'a Job) -> HostFuture<'a, SpawnedMonitor> {
        Box::pin(async {
            // It may have been cleared, and the guest's writes go there.
            create_private(launcher.cache.folder())?;
            spawn_child(&launcher.monitor)
        })
    }
}

fn spawn_child(program: &Path) -> Result<SpawnedMonitor, Error> {
    let connect = || {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        std::io::Result::Ok((UnixStream::from_std(ours)?, theirs.try_clone()?, theirs))
    };
    let (stream, input, output) = connect().map_err(Error::system("create a socket pair"))?;
    let mut command = Command::new(program);
    command.env_clear().stdin(OwnedFd::from(input)).stdout(OwnedFd::from(output)).stderr(Stdio::null());
    // Ctrl-C at a terminal is for the guest's command, and must not end the VM.
    command.process_group(0);
    // A stuck monitor does not notice the end of its stream, and a runtime that shuts down waits for no child.
    command.kill_on_drop(true);
    let child = command.spawn().io_context("run", program)?;
    Ok((stream, Some(child)))
}

/// Why this machine's own KVM cannot run sandboxes for this user, if it cannot.
pub fn kvm_unavailable_reason() -> Option<&'static str> {
    // Some machines have a software /dev/kvm that cannot boot Linux, so the device alone proves nothing.
    let cpu = CpuId::new();
    let vmx = || cpu.get_feature_info().is_some_and(|features| features.has_vmx());
    let svm =
        || cpu.get_extended_processor_and_feature_identifiers().is_some_and(|features| features.has_svm());
    if !vmx() && !svm() {
        return Some("this CPU offers no hardware virtualization");
    }
    match accessat(CWD, "/dev/kvm", Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS) {
        Ok(()) => None,
        Err(rustix::io::Errno::NOENT) => Some("/dev/kvm is missing (load the module kvm_intel or kvm_amd)"),
        Err(_) => Some("this user may not open /dev/kvm (join its group, usually `kvm`)"),
    }
}

/// The CPU's model and features, and the kernel whose KVM passes them on.
fn native_cpu_identity() -> Digest {
    let (basic, extended) = (cpuid_count(1, 0), cpuid_count(7, 0));
    let words = [basic.eax, basic.ecx, basic.edx, extended.ebx, extended.ecx, extended.edx];
    let system = rustix::system::uname();
    Digest::of_parts(&[words.map(u32::to_le_bytes).as_flattened(), system.release().to_bytes()])
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use rustix::process::{
        Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
    };

    use super::*;

    #[tokio::test]
    async fn a_stopped_monitor_is_killed_when_its_task_is_dropped() {
        let monitor = spawn_child("/bin/cat".as_ref()).unwrap();
        let pid = Pid::from_raw(monitor.1.as_ref().unwrap().id().unwrap() as i32).unwrap();
        let process = pidfd_open(pid, PidfdFlags::empty()).unwrap();
        pidfd_send_signal(&process, Signal::STOP).unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();

        drop(monitor);
        let timeout = Timespec { tv_sec: 10, tv_nsec: 0 };
        if poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&timeout)) != Ok(1) {
            pidfd_send_signal(&process, Signal::KILL).unwrap();
            panic!("the monitor is still there");
        }
    }
}
