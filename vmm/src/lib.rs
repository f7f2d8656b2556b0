//! The monitor: one microVM on KVM, driven by a supervisor through stdin and stdout.

mod arch;
mod boot;
mod control;
mod devices;
mod error;
mod failure;
pub mod jail;
pub mod log;
mod memory;
mod resources;
mod restore;
mod save;
mod shared_copies;
mod supervisor;
mod usage;
mod vcpu;
mod vm;

#[cfg(fuzzing)]
pub use devices::fuzz;
use error::Error;
use jail::{Role, SeccompGuard};
use supervisor::SupervisorLink;
use thawbox_pager::Pager;
use thawbox_protocol::monitor::{Answer, Job};

/// Does the job that arrives on stdin, and exits when it is done, fails, or stdin ends.
pub fn run() -> ! {
    jail::prepare();
    match work() {
        Ok(()) => failure::exit(0),
        Err(error) => failure::fail(error),
    }
}

fn work() -> Result<(), Error> {
    let (supervisor, job) = SupervisorLink::connect()?;
    // No vCPU runs until this has been applied.
    let seccomp = SeccompGuard::new(Role::Main);
    let started = match job {
        Job::Boot(job) => boot::boot(&job, &supervisor),
        Job::Restore(job) => restore::restore(job, &supervisor),
        Job::Fill(plan) => return shared_copies::fill(plan, &supervisor),
        Job::Evict { prefixes, spares_used } => {
            shared_copies::shared_copies()?.evict(&prefixes, spares_used);
            return supervisor.answer(&Answer::Done);
        }
        Job::Check(vm_state) => {
            restore::check(&vm_state)?;
            return supervisor.answer(&Answer::Done);
        }
        Job::Probe => return supervisor.answer(&probe()?),
    };
    let (vm, answer) = started?;
    control::serve(vm, &answer, &supervisor, seccomp)
}

fn probe() -> Result<Answer, Error> {
    vm::create_vm(&vm::open_kvm()?)?;
    let userfaultfd_refusal = Pager::new().err().map(|error| error.to_string());
    Ok(Answer::Host { userfaultfd_refusal, missing: jail::probe()? })
}
