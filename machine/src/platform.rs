//! Where monitors run: on this machine's KVM, or on the emulated host.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use raw_cpuid::{CpuId, native_cpuid::cpuid_count};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use thawbox_emulator::{Emulator, SCRATCH_FOLDER, immutable_path};
use thawbox_protocol::agent::{self, Op, Reply, Request};
use thawbox_protocol::jail::Jail;
use thawbox_protocol::message::asynchronous::{receive, send};
use thawbox_protocol::monitor::HostPath;
use thawbox_protocol::text::printable;
use thawbox_store::{Blob, Cache, Digest, IoContext, create_private};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::{Error, Reporter, unblock};

/// A place where monitors can run.
#[derive(Clone)]
pub struct Platform {
    /// Holds what can be rebuilt.
    pub cache: Cache,
    /// The path of `thawbox-vmm`.
    pub monitor: PathBuf,
    /// Without one, monitors run natively.
    pub emulator: Option<Emulator>,
    /// How firmly monitors that run a guest are confined.
    pub jail: Jail,
    /// Hears about slow steps.
    pub progress: Reporter,
}

/// Why this machine's own KVM cannot run sandboxes for this user, if it cannot.
pub fn hardware_refusal() -> Option<&'static str> {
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

impl Platform {
    /// How a monitor finds a file that never changes.
    pub fn path_of(&self, blob: &Blob) -> HostPath {
        match self.emulator {
            Some(_) => immutable_path(&blob.path).as_path().into(),
            None => blob.path.as_path().into(),
        }
    }

    /// Where a monitor keeps its guest's writes.
    pub fn scratch(&self) -> HostPath {
        match self.emulator {
            Some(_) => Path::new(SCRATCH_FOLDER).into(),
            None => self.cache.folder().into(),
        }
    }

    /// Changes with the monitor's program, and with the CPU that guests see.
    pub(crate) async fn identity(&self) -> Result<Digest, Error> {
        let cpu = match &self.emulator {
            Some(emulator) => self.prepared(emulator).await?.cpu_identity()?,
            None => native_cpu_identity(),
        };
        Ok(Digest::of_parts(&[&cpu.0, &self.monitor_copy()?.digest.0]))
    }

    async fn prepared<'a>(&self, emulator: &'a Emulator) -> Result<&'a Emulator, Error> {
        if !emulator.is_prepared() {
            let (emulator, progress) = (emulator.clone(), self.progress.clone());
            unblock(move || emulator.prepare(&*progress)).await?;
        }
        Ok(emulator)
    }

    fn monitor_copy(&self) -> Result<Blob, Error> {
        Ok(self.cache.copy_of(&self.monitor)?)
    }

    /// Starts a monitor. Returns its stdio, and the process unless that is on the emulated host.
    pub(crate) async fn spawn(&self) -> Result<(UnixStream, Option<Child>), Error> {
        match &self.emulator {
            Some(emulator) => Ok((self.spawn_emulated(emulator).await?, None)),
            None => self.spawn_native(),
        }
    }

    fn spawn_native(&self) -> Result<(UnixStream, Option<Child>), Error> {
        // It may have been cleared, and the guest's writes go there.
        create_private(self.cache.folder())?;
        let connect = || {
            let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            std::io::Result::Ok((UnixStream::from_std(ours)?, theirs.try_clone()?, theirs))
        };
        let (stream, input, output) = connect().map_err(Error::system("create a socket pair"))?;
        let mut command = Command::new(&self.monitor);
        command.env_clear().stdin(OwnedFd::from(input)).stdout(OwnedFd::from(output)).stderr(Stdio::null());
        // Ctrl-C at a terminal is for the guest's command, and must not end the VM.
        let child = command.process_group(0).spawn().doing("run", &self.monitor)?;
        Ok((stream, Some(child)))
    }

    async fn spawn_emulated(&self, emulator: &Emulator) -> Result<UnixStream, Error> {
        // A copy that is named by its content can be cached there, and still never be stale.
        let program = immutable_path(&self.monitor_copy()?.path).as_os_str().as_bytes().to_vec().into();
        let mut stream = emulator.connect(&*self.progress).await?;
        let request = Request { version: agent::VERSION, wake: None, op: Op::Splice { program } };
        let action = "start a monitor on the emulated host";
        send(&mut stream, &request).await.map_err(Error::system(action))?;
        match receive(&mut stream).await.map_err(Error::system(action))? {
            Reply::Done => Ok(stream),
            Reply::Failed(failure) => Err(Error::Refused(printable(&failure.message))),
            _ => Err(Error::Nonsense("emulated host")),
        }
    }
}

/// The CPU's model and features, and the kernel whose KVM passes them on.
fn native_cpu_identity() -> Digest {
    let (basic, extended) = (cpuid_count(1, 0), cpuid_count(7, 0));
    let words = [basic.eax, basic.ecx, basic.edx, extended.ebx, extended.ecx, extended.edx];
    let system = rustix::system::uname();
    Digest::of_parts(&[words.map(u32::to_le_bytes).as_flattened(), system.release().to_bytes()])
}
