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
mod remote_layers;
mod resources;
mod restore;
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
        Job::Restore(job) => restore::restore(&job, &supervisor),
        Job::Stage(job) => {
            supervisor.start_reader()?;
            restore::stage(&job, &supervisor.mux)?;
            return supervisor.answer(&Answer::Done);
        }
        Job::Unstage(manifest) => {
            restore::unstage(&manifest)?;
            return supervisor.answer(&Answer::Done);
        }
        Job::Check(manifest) => {
            restore::check(&manifest)?;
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
