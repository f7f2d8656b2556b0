//! The monitor: one microVM on KVM, driven by a supervisor through stdin and stdout.

mod boot;
mod control;
mod devices;
mod equipment;
mod error;
mod failure;
pub mod jail;
mod layout;
mod machine;
mod memory;
mod supervisor;
mod supply;
mod thaw;
mod usage;
mod vcpu;

#[cfg(fuzzing)]
pub use devices::fuzz;
use error::Error;
use jail::{Role, Seal};
use supervisor::Supervisor;
use thawbox_protocol::monitor::{Answer, Job};
use thawbox_snapshot::Pager;

/// Does the job that arrives on stdin, and exits when it is done, fails, or stdin ends.
pub fn run() -> ! {
    jail::prepare();
    match work() {
        Ok(()) => failure::exit(0),
        Err(error) => failure::fail(error),
    }
}

fn work() -> Result<(), Error> {
    let (supervisor, job) = Supervisor::greet()?;
    // No vCPU runs until this has been applied.
    let seal = Seal::new(Role::Main);
    let answer = match job {
        Job::Boot(job) => return control::serve(boot::boot(&job, &supervisor)?, &supervisor.control, seal),
        Job::Restore(job) => {
            return control::serve(thaw::restore(&job, &supervisor)?, &supervisor.control, seal);
        }
        Job::Stage(job) => {
            supervisor.listen().and_then(|()| thaw::stage(&job, &supervisor.link)).map(|()| Answer::Done)
        }
        Job::Unstage(manifest) => thaw::unstage(&manifest).map(|()| Answer::Done),
        Job::Check(manifest) => thaw::check(&manifest).map(|_| Answer::Done),
        Job::Probe => probe(),
    };
    control::send(&supervisor.control, &answer?)
}

fn probe() -> Result<Answer, Error> {
    machine::create_vm(&machine::open_kvm()?)?;
    let userfaultfd_refusal = Pager::new().err().map(|error| error.to_string());
    Ok(Answer::Host { userfaultfd_refusal, missing: jail::probe()? })
}
