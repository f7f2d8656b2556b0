//! The system calls that each thread may make. Any other kills the monitor.

use std::collections::BTreeMap;
use std::io;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use thawbox_protocol::monitor::VolumeSpec;

use crate::arch::seccomp as arch;

/// What a thread is for.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// It serves the devices and the supervisor's commands.
    Main,
    /// It runs the guest.
    Vcpu,
    /// It reads the supervisor's stream.
    Stream,
    /// It serves page faults.
    Pager,
    /// It syncs the volumes' files, and wakes the main thread to try a lock again.
    VolumeWorker,
}

/// The most that any of a monitor's volumes allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum VolumeAccess {
    None,
    ReadOnly,
    Writable,
}

/// A system call, and a condition on it.
#[derive(Clone, Copy)]
enum Call {
    Any(c_long),
    /// The argument with this index, under this mask, has this value.
    Where(c_long, u8, c_int, c_int),
}

use Call::{Any, Where};

/// By type and number, as in `linux/{kvm,userfaultfd,fs}.h`. The kernel checks size and direction.
const fn ioctl(kind: c_int, number: c_int) -> Call {
    Where(SYS_ioctl, 1, 0xffff, kind << 8 | number)
}

const fn kvm(number: c_int) -> Call {
    ioctl(0xae, number)
}

const fn fcntl(command: c_int) -> Call {
    Where(SYS_fcntl, 1, !0, command)
}

/// Memory that cannot be run, locks, time, and reporting a failure.
const EVERY_THREAD: &[Call] = &[
    Any(SYS_brk),
    Any(SYS_clock_gettime),
    Any(SYS_exit_group),
    Any(SYS_futex),
    Where(SYS_mmap, 2, PROT_EXEC, 0),
    Any(SYS_mremap),
    Any(SYS_munmap),
    Any(SYS_restart_syscall),
    Any(SYS_write),
    Any(SYS_writev),
];

const STREAM: &[Call] = &[Any(SYS_read)];

const VOLUME_WORKER: &[Call] = &[
    Any(SYS_close),
    Any(SYS_fdatasync),
    Any(SYS_fsync),
    Any(SYS_sched_yield),
    Any(SYS_syncfs),
    fcntl(F_GETFD),
];

const USE_HUGE_PAGES: Call = Where(SYS_madvise, 2, !0, MADV_HUGEPAGE);
const UFFDIO_REGISTER: Call = ioctl(0xaa, 0x00);

const PAGER: &[Call] = &[
    USE_HUGE_PAGES,
    Where(SYS_madvise, 2, !0, MADV_NOHUGEPAGE),
    UFFDIO_REGISTER,
    Any(SYS_pread64),
    Any(SYS_read),
    ioctl(0xaa, 0x02), // UFFDIO_WAKE
    ioctl(0xaa, 0x03), // UFFDIO_COPY
];

const VCPU: &[Call] = &[
    Any(SYS_rt_sigreturn),
    kvm(0x80), // KVM_RUN
];

/// A reset of the file system's device closes its files.
const VCPU_WITH_SHARES: &[Call] = &[Any(SYS_close), fcntl(F_GETFD), fcntl(F_OFD_SETLK)];

const MAIN: &[Call] = &[
    Any(SYS_close),
    Any(arch::EPOLL_WAIT),
    Any(SYS_fallocate),
    Any(SYS_fstat),
    Any(SYS_getpid),
    Any(SYS_pread64),
    Any(SYS_pwrite64),
    Any(SYS_read),
    Any(SYS_rt_sigprocmask),
    Any(SYS_sync_file_range),
    USE_HUGE_PAGES,
    UFFDIO_REGISTER,
    ioctl(0xaa, 0x06), // UFFDIO_WRITEPROTECT
    ioctl(0x66, 0x10), // PAGEMAP_SCAN
    fcntl(F_GETFD),    // a build with debug assertions checks what it closes
    kvm(0xce),         // KVM_GET_STATS_FD
];

const MAIN_WITH_SHARES: &[Call] = &[
    Any(SYS_flock),
    Any(SYS_fstatfs),
    Any(SYS_getdents64),
    Any(SYS_lseek),
    Any(SYS_name_to_handle_at),
    Any(SYS_newfstatat),
    Any(arch::OPEN),
    Any(SYS_openat),
    Any(SYS_openat2),
    Any(SYS_readlinkat),
    Any(SYS_sched_yield),
    Any(SYS_statx),
    fcntl(F_DUPFD_CLOEXEC),
    fcntl(F_GETFL),
    fcntl(F_OFD_GETLK),
    fcntl(F_OFD_SETLK),
];

const MAIN_WITH_WRITABLE_SHARES: &[Call] = &[
    Where(SYS_fchmodat, 2, S_ISUID as c_int, 0),
    Any(SYS_fchownat), // without capabilities it can give no file away
    Any(SYS_ftruncate),
    Any(SYS_geteuid),
    Any(SYS_linkat),
    Any(SYS_mkdirat),
    Any(SYS_mknodat),
    Any(SYS_pwritev2),
    Any(SYS_renameat2),
    Any(SYS_symlinkat),
    Any(SYS_unlinkat),
    Any(SYS_utimensat),
];

impl VolumeAccess {
    pub fn of(volumes: &[VolumeSpec]) -> Self {
        let kinds =
            volumes.iter().map(|volume| if volume.writable { Self::Writable } else { Self::ReadOnly });
        kinds.max().unwrap_or(Self::None)
    }
}

/// Filters the calling thread.
pub(super) fn restrict(role: Role, access: VolumeAccess) -> io::Result<()> {
    let program = compile(&allowed(role, access)).map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(io::Error::other)
}

fn allowed(role: Role, access: VolumeAccess) -> Vec<Call> {
    // It can kick its own vCPUs, and nobody else.
    let kick = [Where(SYS_tgkill, 0, !0, std::process::id() as c_int)];
    let own: &[&[Call]] = match (role, access) {
        (Role::Main, VolumeAccess::None) => &[MAIN, &kick],
        (Role::Main, VolumeAccess::ReadOnly) => &[MAIN, &kick, MAIN_WITH_SHARES],
        (Role::Main, VolumeAccess::Writable) => &[MAIN, &kick, MAIN_WITH_SHARES, MAIN_WITH_WRITABLE_SHARES],
        (Role::Vcpu, VolumeAccess::None) => &[VCPU],
        (Role::Vcpu, _) => &[VCPU, VCPU_WITH_SHARES],
        (Role::Stream, _) => &[STREAM],
        (Role::Pager, _) => &[PAGER],
        (Role::VolumeWorker, _) => &[VOLUME_WORKER],
    };
    let ioctls = match role {
        Role::Main => arch::MAIN_IOCTLS,
        Role::Vcpu => arch::VCPU_IOCTLS,
        Role::Stream | Role::Pager | Role::VolumeWorker => &[],
    };
    let mut calls = [EVERY_THREAD, &own.concat()].concat();
    calls.extend(ioctls.iter().copied().map(kvm));
    calls
}

fn compile(calls: &[Call]) -> Result<BpfProgram, seccompiler::BackendError> {
    let masked = |argument, mask: c_int, value: c_int| {
        let comparison = SeccompCmpOp::MaskedEq((mask as u32).into());
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, (value as u32).into())
    };
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for call in calls {
        let (Any(number) | Where(number, ..)) = *call;
        let alternatives = rules.entry(number).or_default();
        if let Where(_, argument, mask, value) = *call {
            let mut conditions = vec![masked(argument, mask, value)?];
            if number == SYS_mmap {
                // Writing through a shared mapping would leave a file setuid.
                conditions.push(masked(3, MAP_TYPE, MAP_PRIVATE)?);
            }
            alternatives.push(SeccompRule::new(conditions)?);
        }
    }
    SeccompFilter::new(rules, SeccompAction::KillProcess, SeccompAction::Allow, arch::TARGET)?.try_into()
}

/// With more than one arena, glibc's allocator opens files in `/proc` and `/sys` from any thread.
pub(super) fn keep_one_arena() {
    #[expect(unsafe_code, reason = "mallopt has no safe binding")]
    // SAFETY: it has no preconditions.
    unsafe {
        mallopt(M_ARENA_MAX, 1)
    };
}
