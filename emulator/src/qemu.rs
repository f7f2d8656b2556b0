//! The machine that QEMU emulates.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{getegid, geteuid};
use thawbox_relay::DISK_BYTES;
use thawbox_relay::layout::{
    CONFINED_VARIABLE, IMMUTABLE_TAG, MODULE_PREFIX, MONITOR_USER_VARIABLE, ROOT_TAG,
};
use thawbox_store::{Blob, Cache, Digest, IoContext};
use tokio::process::Child;

use crate::jail::{self, Jail};
use crate::kernel::{self, KernelBundle};
use crate::{Error, Profile, process, programs, scratch, tsc};

/// The program of `emulator/init`.
static INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/program"));
const INIT_DIGEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/program.digest"));

/// Told that string instructions are fast, software copies with `rep movsb`, which QEMU runs a byte at a
/// time. A fifth level of page tables would only lengthen each walk. Guests have no use for protection keys.
const CPU_FEATURES: &str = "svm=on,npt=on,erms=off,fsrm=off,la57=off,pku=off";
const MAX_MEMORY_MIB: u64 = 16 << 10;
/// How many commands at once can have a mount of the unconfined host's root to themselves. Each takes a device.
const PRIVATE_MOUNTS: usize = 12;

const OPTIONS: &[&str] = &[
    "-nodefaults -no-user-config -no-reboot -display none -nic none",
    "-machine q35,smm=off,sata=off,smbus=off,i8042=off,vmport=off",
    "-sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny",
    "-chardev file,id=console,path=/proc/self/fd/1,append=on -serial chardev:console",
    "-device virtio-serial-pci,max_ports=2 -device virtserialport,nr=1,chardev=link",
    "-device virtio-blk-pci,drive=scratch,werror=report,rerror=report",
    "-device virtio-blk-pci,drive=link,werror=report,rerror=report",
    "-device virtio-balloon-pci,free-page-reporting=on",
];

/// A kernel argument. QEMU translates a program anew for each address that it is loaded at, which with random
/// addresses is three quarters of the time that a short command takes.
pub const FIXED_ADDRESSES: &str = "norandmaps";

const KERNEL_ARGUMENTS: &[&str] = &[
    "console=ttyS0 quiet panic=-1 oops=panic",
    // A busy real machine looks like faulty hardware.
    "tsc=reliable no_timer_check nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
    // QEMU's jail is the boundary that counts, and these defences are slow under emulation.
    "mitigations=off init_on_alloc=0 randomize_kstack_offset=off audit=0 lsm=landlock",
    FIXED_ADDRESSES,
    // A context switch empties QEMU's TLB, so a long write should end before its reader runs.
    "preempt=none",
    // The init starts the others.
    "maxcpus=1",
    "cryptomgr.notests=1 initcall_blacklist=jent_mod_init noresume transparent_hugepage=madvise",
];

/// Which of the two emulated hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HostKind {
    /// Runs sandboxes, in a [`Jail`].
    Confined,
    /// Runs the user's own commands, and has all the user's files.
    Unconfined,
}

/// The broker's end of the way to the emulated host's init.
pub(crate) struct Link {
    pub stream: UnixStream,
    pub disk: File,
}

/// What an emulated host is made from.
pub(crate) struct QemuSpec {
    qemu: PathBuf,
    /// Changes when QEMU's binary does.
    qemu_stamp: String,
    bundle: Blob,
    profile: Profile,
}

impl QemuSpec {
    pub(crate) fn find(cache: &Cache) -> Result<Self, Error> {
        let qemu = programs::QEMU.find()?;
        let binary = fs::metadata(&qemu).io_context("inspect", &qemu)?;
        let qemu_stamp = format!("{} {} {}", binary.len(), binary.mtime(), binary.mtime_nsec());
        let profile = Profile::from_env()?;
        let bundle = kernel::cached(cache, &profile.linux).ok_or(Error::NotPrepared)?;
        Ok(Self { qemu, qemu_stamp, bundle, profile })
    }

    /// QEMU's program, with no link in its path.
    pub(crate) fn program(&self) -> Result<PathBuf, Error> {
        Ok(self.qemu.canonicalize().io_context("locate", &self.qemu)?)
    }

    pub(crate) fn cpu_identity(&self) -> Digest {
        Digest::of_parts(&[
            self.qemu_stamp.as_bytes(),
            self.profile.cpu.as_bytes(),
            CPU_FEATURES.as_bytes(),
            &self.bundle.digest.0,
        ])
    }

    /// Changes with QEMU, its options, the kernel and the init. It names the broker's socket, so a client never
    /// reaches a host that runs another init: it starts one of its own.
    pub(crate) fn identity(&self, kind: HostKind) -> Digest {
        let settings = [options(kind, &self.profile), kernel_arguments(kind, &self.profile)].join(" ");
        Digest::of_parts(&[&self.cpu_identity().0, INIT_DIGEST, settings.as_bytes()])
    }

    /// Starts QEMU, which dies with this thread. Returns it and the link to the emulated host's init.
    pub(crate) fn launch(
        &self,
        cache: &Cache,
        log: &File,
        jail: Option<Jail>,
    ) -> Result<(Child, Link), Error> {
        let kind = if jail.is_some() { HostKind::Confined } else { HostKind::Unconfined };
        let disk = scratch::create(cache.folder())?;
        let KernelBundle { kernel, modules } = KernelBundle::read(&self.bundle)?;
        let names: Vec<_> = (0..modules.len()).map(|index| format!("{MODULE_PREFIX}{index}")).collect();
        let files: Vec<_> = names.iter().zip(&modules).map(|(name, code)| (&**name, &code[..])).collect();
        let (ours, theirs) = UnixStream::pair().map_err(Error::system("create a socket pair"))?;
        let link = Link { stream: ours, disk: link_disk().map_err(Error::system("create the link's disk"))? };

        // Files are passed as descriptors, so no path needs quoting in QEMU's options.
        let inherited: [OwnedFd; 5] = [
            in_memory(&kernel)?,
            in_memory(&thawbox_initramfs::archive(INIT, &files))?,
            disk.into(),
            theirs.into(),
            link.disk.try_clone().map_err(Error::system("duplicate a descriptor"))?.into(),
        ];
        for descriptor in &inherited {
            fcntl_setfd(descriptor, FdFlags::empty()).map_err(Error::system("pass a file to QEMU"))?;
        }
        let [kernel, initramfs, disk, stream, slots] = inherited.each_ref().map(AsRawFd::as_raw_fd);
        let resources = format!(
            "-m {}M -kernel /proc/self/fd/{kernel} -initrd /proc/self/fd/{initramfs} \
             -chardev socket,id=link,fd={stream} \
             -drive if=none,id=link,format=raw,cache=unsafe,file.locking=off,file=/proc/self/fd/{slots} \
             -drive if=none,id=scratch,format=raw,discard=unmap,file.locking=off,file=/proc/self/fd/{disk}",
            memory_mib(),
        );
        let arguments =
            format!("{} tsc_early_khz={}", kernel_arguments(kind, &self.profile), tsc::kilohertz());

        let output = || log.try_clone().map_err(Error::system("duplicate a descriptor"));
        let mut command = Command::new(self.program()?);
        command
            .args(resources.split(' '))
            .args(options(kind, &self.profile).split(' '))
            .args(["-append", &arguments]);
        // Given `/dev/null`, root's QEMU could change that device's mode.
        command.env_clear().stdin(Stdio::piped()).stdout(output()?).stderr(output()?);
        process::die_with_parent(&mut command);
        if let Some(jail) = jail {
            jail.confine(&mut command).map_err(Error::Jail)?;
        }
        Ok((tokio::process::Command::from(command).spawn().io_context("run", &self.qemu)?, link))
    }
}

fn kernel_arguments(kind: HostKind, profile: &Profile) -> String {
    let mut common = KERNEL_ARGUMENTS.join(" ");
    if profile.starts_as_caller {
        let [uid, gid] = [geteuid().as_raw(), getegid().as_raw()];
        common += &format!(" {MONITOR_USER_VARIABLE}={uid}:{gid} sysctl.vm.unprivileged_userfaultfd=1");
    }
    match kind {
        HostKind::Confined => format!("{common} {CONFINED_VARIABLE}=1"),
        HostKind::Unconfined => common,
    }
}

fn options(kind: HostKind, Profile { cpu, cpus, .. }: &Profile) -> String {
    let (folder, private_mounts) = match kind {
        HostKind::Confined => (jail::EXPORT, 0),
        HostKind::Unconfined => ("/", PRIVATE_MOUNTS),
    };
    let export = |id: &str, tag: &str, extra: &str| {
        format!(
            " -fsdev local,id={id},path={folder},security_model=none,multidevs=remap{extra} \
             -device virtio-9p-pci,fsdev={id},mount_tag={tag}"
        )
    };
    let roots: String =
        (0..=private_mounts).map(|index| export(&format!("root{index}"), ROOT_TAG, "")).collect();
    // Where CPUs take turns on one thread, QEMU delivers an interrupt that KVM injects again at the end of the turn.
    let threads = if *cpus == 1 { "single" } else { "multi" };
    format!(
        "-cpu {cpu},{CPU_FEATURES} -smp {cpus} -accel tcg,thread={threads},tb-size=1024 {}{roots}{}",
        OPTIONS.join(" "),
        export("immutable", IMMUTABLE_TAG, ",readonly=on")
    )
}

/// Half of the real machine's. Only what is in use costs anything.
fn memory_mib() -> u64 {
    let system = rustix::system::sysinfo();
    ((system.totalram * u64::from(system.mem_unit) / 2) >> 20).min(MAX_MEMORY_MIB)
}

/// QEMU cannot change its size.
pub(crate) fn link_disk() -> io::Result<File> {
    let disk = File::from(memfd_create("link", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    disk.set_len(DISK_BYTES)?;
    fcntl_add_seals(&disk, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(disk)
}

fn in_memory(content: &[u8]) -> Result<OwnedFd, Error> {
    let action = "hold a boot file in memory";
    let mut file = File::from(memfd_create("thawbox", MemfdFlags::CLOEXEC).map_err(Error::system(action))?);
    file.write_all(content).map_err(Error::system(action))?;
    Ok(file.into())
}
