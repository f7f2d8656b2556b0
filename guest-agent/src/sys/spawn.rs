//! Starts a program the way `vfork` does, straight into its cgroup.
//!
//! Until `execve`, the child runs on the caller's memory and stack while the calling thread waits. No page
//! is copied, but the child must not allocate, lock or panic.

use std::arch::asm;
use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicI32;
use std::{io, ptr};

use rustix::event::{self, PollFd, PollFlags};
use rustix::fs::{self, Access};
use rustix::io::{Errno, retry_on_intr};
use rustix::{process, stdio, thread};

use super::{scheduling, signals};
use crate::accounts::Credentials;

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Everything about a new process. It leads a session of its own, and has only its stdio open.
pub struct SpawnPlan<'a> {
    /// The places where the program may be. The first that can be run is.
    pub programs: &'a [CString],
    /// Its arguments, the first of which is its name.
    pub argv: &'a [CString],
    /// Its variables, each as `NAME=value`.
    pub env: &'a [CString],
    /// The first of these that can be entered is the working folder. With none, it keeps the caller's.
    pub folders: &'a [CString],
    /// Its descriptors 0, 1 and 2.
    pub stdio: [BorrowedFd<'a>; 3],
    /// Whether stdin becomes the controlling terminal.
    pub terminal: bool,
    /// With none, it keeps the caller's.
    pub credentials: Option<&'a Credentials>,
    /// Whether setuid programs are kept from raising its privileges.
    pub no_new_privileges: bool,
    /// The cgroup's folder. With none, it joins the caller's.
    pub cgroup: Option<BorrowedFd<'a>>,
}

impl<'a> SpawnPlan<'a> {
    /// A program with no arguments and no variables, which shares the caller's stderr.
    pub fn new(program: &'a [CString; 1], stdin: BorrowedFd<'a>, stdout: BorrowedFd<'a>) -> Self {
        Self {
            programs: program,
            argv: program,
            env: &[],
            folders: &[],
            stdio: [stdin, stdout, stdio::stderr()],
            terminal: false,
            credentials: None,
            no_new_privileges: false,
            cgroup: None,
        }
    }
}

/// The step at which a start failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Creating the process.
    Clone,
    /// Giving it its stdio, session and credentials.
    Prepare,
    /// Entering the working folder.
    Folder,
    /// Finding the program.
    Find,
    /// Running a program that exists.
    Run,
}

/// Why a start failed.
pub type SpawnError = (Step, Errno);

/// What the child is given, and where it leaves its error.
struct ChildContext<'a> {
    plan: &'a SpawnPlan<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    error: Option<SpawnError>,
}

/// Returns a pidfd once the program runs. The kernel stores the child's id in `pid` before the child starts.
pub fn spawn(plan: &SpawnPlan, pid: &AtomicI32) -> Result<OwnedFd, SpawnError> {
    let pointers = |list: &[CString]| list.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
    let mut context = ChildContext { plan, argv: pointers(plan.argv), env: pointers(plan.env), error: None };
    let mut pidfd: libc::c_int = -1;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD | libc::CLONE_PARENT_SETTID;
    let arguments = libc::clone_args {
        flags: flags as u64 | CLONE_CLEAR_SIGHAND | plan.cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        pidfd: &raw mut pidfd as u64,
        child_tid: 0,
        parent_tid: pid.as_ptr() as u64,
        exit_signal: libc::SIGCHLD as u64,
        stack: 0,
        stack_size: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
        cgroup: plan.cgroup.map_or(0, |cgroup| cgroup.as_raw_fd() as u64),
    };
    let result: i64;
    // SAFETY: the kernel reads `arguments` and writes `pidfd` and `pid`, which outlive the call. The child
    // never leaves this block, and uses only the stack below it, which `asm!` leaves free and aligned for a
    // call. This thread is suspended until the child no longer shares its memory.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {child}",
            "2:",
            child = sym child,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of::<libc::clone_args>(),
            in("rdx") &raw mut context,
            clobber_abi("C"),
        );
    }
    if result < 0 {
        return Err((Step::Clone, Errno::from_raw_os_error(-result as i32)));
    }
    // SAFETY: the clone succeeded, so this is a new descriptor with no other owner.
    let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
    let Some(error) = context.error else { return Ok(pidfd) };
    // Its cgroup can be removed only once the child is all gone.
    let _ = retry_on_intr(|| event::poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], None));
    Err(error)
}

extern "C" fn child(context: &mut ChildContext) -> ! {
    let Err(error) = become_program(context);
    context.error = Some(error);
    // SAFETY: `_exit` runs no handlers, so it leaves the shared memory alone.
    unsafe { libc::_exit(127) }
}

fn become_program(context: &ChildContext) -> Result<Infallible, SpawnError> {
    let plan = context.plan;
    prepare(plan).map_err(|errno| (Step::Prepare, errno))?;
    let mut entered = Ok(());
    for folder in plan.folders {
        entered = process::chdir(folder);
        if entered.is_ok() {
            break;
        }
    }
    entered.map_err(|errno| (Step::Folder, errno))?;

    let mut last = Errno::NOENT;
    for program in plan.programs {
        last = execute(program, context);
        if ![Errno::NOENT, Errno::NOTDIR, Errno::ACCESS].contains(&last) {
            return Err((Step::Run, last));
        }
    }
    // Those errors may be about the way to the file, the file itself or its interpreter.
    match plan.programs.iter().find(|program| fs::access(*program, Access::EXISTS).is_ok()) {
        Some(program) => Err((Step::Run, execute(program, context))),
        None => Err((Step::Find, last)),
    }
}

fn prepare(plan: &SpawnPlan) -> Result<(), Errno> {
    let [input, output, errors] = plan.stdio;
    stdio::dup2_stdin(input)?;
    stdio::dup2_stdout(output)?;
    stdio::dup2_stderr(errors)?;
    // If a path hangs before `execve`, the child must not be holding other commands' pipes open.
    // SAFETY: the child has its own table of descriptors, and uses none above 2 from here on.
    if unsafe { libc::syscall(libc::SYS_close_range, 3_u32, u32::MAX, 0_u32) } != 0 {
        return Err(last_errno());
    }
    process::setsid()?;
    if plan.terminal {
        process::ioctl_tiocsctty(stdio::stdin())?;
    }
    scheduling::set_policy(libc::SCHED_OTHER).map_err(|_| last_errno())?;
    signals::restore_defaults();
    if plan.no_new_privileges {
        thread::set_no_new_privs(true)?;
    }
    if let Some(credentials) = plan.credentials {
        credentials.assume()?;
    }
    Ok(())
}

fn execute(program: &CStr, context: &ChildContext) -> Errno {
    // SAFETY: both lists hold pointers to the plan's strings, and end in a null pointer.
    unsafe { libc::execve(program.as_ptr(), context.argv.as_ptr(), context.env.as_ptr()) };
    last_errno()
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}
