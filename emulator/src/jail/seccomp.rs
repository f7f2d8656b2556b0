//! The system calls that a confined QEMU may make.
//!
//! Any other fails with `ENOSYS`, which QEMU's libraries take for an old kernel: their versions differ too much
//! for a stray call to be fatal. Once it has started, QEMU's own `-sandbox` filter also forbids `execve`.

use std::collections::BTreeMap;
use std::io;

use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

/// Stands for QEMU's process id, which is not known until the fork. No process has it.
const OWN_PID: c_int = 0x7fff_5a5a;

const MEMORY: &[c_long] = &[SYS_brk, SYS_madvise, SYS_mprotect, SYS_mremap, SYS_munmap];

const PROCESS: &[c_long] = &[
    SYS_arch_prctl,
    SYS_execve,
    SYS_exit,
    SYS_exit_group,
    SYS_futex,
    SYS_getegid,
    SYS_geteuid,
    SYS_getgid,
    SYS_getpid,
    SYS_getppid,
    SYS_getrandom,
    SYS_gettid,
    SYS_getuid,
    SYS_membarrier,
    SYS_restart_syscall,
    SYS_rseq,
    SYS_rt_sigaction,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_sched_getaffinity,
    SYS_sched_yield,
    SYS_seccomp,
    SYS_set_robust_list,
    SYS_set_tid_address,
    SYS_sigaltstack,
    SYS_sysinfo,
    SYS_umask,
    SYS_uname,
];

const WAITING: &[c_long] = &[
    SYS_clock_getres,
    SYS_clock_gettime,
    SYS_clock_nanosleep,
    SYS_epoll_create1,
    SYS_epoll_ctl,
    SYS_epoll_pwait,
    SYS_epoll_wait,
    SYS_eventfd2,
    SYS_gettimeofday,
    SYS_nanosleep,
    SYS_pipe2,
    SYS_poll,
    SYS_ppoll,
    SYS_signalfd4,
];

/// For the socket to the broker. No other can be made or connected.
const LINK: &[c_long] =
    &[SYS_getpeername, SYS_getsockname, SYS_getsockopt, SYS_recvmsg, SYS_sendmsg, SYS_shutdown];

const FILES: &[c_long] = &[
    SYS_access,
    SYS_close,
    SYS_dup,
    SYS_fallocate,
    SYS_fchownat,
    SYS_fdatasync,
    SYS_fstat,
    SYS_fstatfs,
    SYS_fsync,
    SYS_ftruncate,
    SYS_getcwd,
    SYS_getdents64,
    SYS_linkat,
    SYS_lseek,
    SYS_mkdirat,
    SYS_newfstatat,
    SYS_pread64,
    SYS_preadv,
    SYS_preadv2,
    SYS_pwrite64,
    SYS_pwritev,
    SYS_pwritev2,
    SYS_read,
    SYS_readlink,
    SYS_readlinkat,
    SYS_readv,
    SYS_renameat,
    SYS_statfs,
    SYS_statx,
    SYS_symlinkat,
    SYS_unlinkat,
    SYS_utimensat,
    SYS_write,
    SYS_writev,
];

/// Each is a call, the index of an argument, a mask, and the value that the argument must have under that.
const CONDITIONAL: &[(c_long, u8, c_int, c_int)] = &[
    // Threads, but no other process and no namespace.
    (SYS_clone, 0, CLONE_THREAD | CLONE_NEWUSER, CLONE_THREAD),
    // No other process can be signalled or limited.
    (SYS_tgkill, 0, !0, OWN_PID),
    (SYS_prlimit64, 0, !0, 0),
    (SYS_fcntl, 1, !0, F_DUPFD_CLOEXEC),
    (SYS_fcntl, 1, !0, F_GETFD),
    (SYS_fcntl, 1, !0, F_GETFL),
    (SYS_fcntl, 1, !0, F_SETFD),
    (SYS_fcntl, 1, !0, F_SETFL),
    (SYS_prctl, 0, !0, PR_SET_NAME),
    (SYS_prctl, 0, !0, PR_SET_NO_NEW_PRIVS),
    (SYS_prctl, 0, !0, PR_SET_TIMERSLACK),
    (SYS_ioctl, 1, !0, FS_IOC_GETVERSION as c_int),
    // No file becomes setuid. One that is stays so only if it is written through a shared mapping.
    (SYS_chmod, 1, S_ISUID as c_int, 0),
    (SYS_mknodat, 2, S_ISUID as c_int, 0),
    (SYS_openat, 3, S_ISUID as c_int, 0),
    (SYS_mmap, 3, MAP_TYPE, MAP_PRIVATE),
];

/// A filter that is made before a fork, and applied after it.
pub(super) struct Filter(BpfProgram);

impl Filter {
    pub(super) fn new() -> io::Result<Self> {
        compile().map(Self).map_err(io::Error::other)
    }

    /// Filters the calling process, which must have one thread. It does not allocate.
    pub(super) fn apply(&mut self) -> io::Result<()> {
        for instruction in self.0.iter_mut().filter(|instruction| instruction.k == OWN_PID as u32) {
            instruction.k = std::process::id();
        }
        seccompiler::apply_filter(&self.0).map_err(|_| io::Error::last_os_error())
    }
}

fn compile() -> Result<BpfProgram, BackendError> {
    let always = [MEMORY, PROCESS, WAITING, LINK, FILES].concat();
    let mut rules: BTreeMap<_, _> = always.into_iter().map(|call| (call, Vec::new())).collect();
    for &(call, argument, mask, value) in CONDITIONAL {
        let comparison = SeccompCmpOp::MaskedEq((mask as u32).into());
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, (value as u32).into())?;
        rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
    }
    let refusal = SeccompAction::Errno(ENOSYS as u32);
    SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

#[cfg(test)]
#[allow(unsafe_code, reason = "the filter is tried between fork and exec")]
mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use super::*;

    /// The error of a call with these first arguments, which the kernel itself would refuse or ignore.
    fn error_of(call: c_long, arguments: impl Fn() -> [c_int; 3] + Send + Sync + 'static) -> Option<c_int> {
        let mut filter = Filter::new().unwrap();
        let attempt = move || {
            filter.apply()?;
            let [first, second, third] = arguments();
            // SAFETY: no argument is a valid pointer.
            let result = unsafe { syscall(call, first, second, third, 0) };
            if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        let mut command = Command::new("true");
        // SAFETY: the steps only make system calls.
        unsafe { command.pre_exec(attempt) };
        command.status().err().and_then(|error| error.raw_os_error())
    }

    #[test]
    fn qemu_can_make_no_socket_and_reach_no_other_process() {
        let parent = std::process::id() as c_int;
        for (call, arguments) in [
            (SYS_socket, [AF_UNIX, SOCK_STREAM, 0]),
            (SYS_connect, [-1, 0, 0]),
            (SYS_kill, [parent, 0, 0]),
            (SYS_tgkill, [parent, parent, 0]),
            (SYS_ptrace, [-1, 0, 0]),
            (SYS_fcntl, [-1, F_SETOWN, 0]),
            (SYS_unshare, [0, 0, 0]),
            (SYS_chmod, [0, 0o4755, 0]),
        ] {
            assert_eq!(error_of(call, move || arguments), Some(ENOSYS), "call {call}");
        }
        assert_eq!(error_of(SYS_chmod, || [0, 0o755, 0]), Some(EFAULT));
        assert_eq!(error_of(SYS_tgkill, || [std::process::id() as c_int, -1, 0]), Some(EINVAL));
    }
}
