//! The monitor: one microVM on KVM, driven by a supervisor through stdin and stdout.

mod boot;
mod control;
mod devices;
mod error;
mod failure;
mod layout;
mod machine;
mod memory;
mod supply;
mod thaw;
mod vcpu;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::thread;

#[cfg(fuzzing)]
pub use devices::fuzz;
use error::{Error, HostContext};
use thawbox_protocol::link::{Channel, Link, Side};
use thawbox_protocol::message;
use thawbox_protocol::monitor::{Answer, CONTROL_PORT, Job, VERSION};
use thawbox_snapshot::Pager;

/// Does the job that arrives on stdin, and exits when it is done, fails, or stdin ends.
pub fn run() -> ! {
    match connect().and_then(|link| work(&link)) {
        Ok(()) => failure::exit(0),
        Err(error) => failure::fail(error),
    }
}

fn connect() -> Result<Link, Error> {
    // The standard handles would buffer by line.
    let output = io::stdout().as_fd().try_clone_to_owned().host("use stdout")?;
    let input = io::stdin().as_fd().try_clone_to_owned().host("use stdin")?;
    let link = Link::blocking(Side::Child, File::from(output));
    failure::report_to(link.clone());
    let reader = link.clone();
    // This thread touches no guest memory and waits for nothing else, so the end of stdin always ends the VM.
    let read = move || failure::exit(reader.read_from(File::from(input)).is_err().into());
    thread::Builder::new().name("stream".into()).spawn(read).host("start a thread")?;
    Ok(link)
}

fn work(link: &Link) -> Result<(), Error> {
    let Some((CONTROL_PORT, control)) = link.accept_blocking() else { return Err(Error::NoSupervisor) };
    let (machine, backend) = match receive_job(&control)? {
        Job::Boot(boot) => (boot::boot(&boot, link)?, None),
        Job::Restore(restore) => {
            thaw::restore(&restore, link).map(|(machine, backend)| (machine, Some(backend)))?
        }
        Job::Stage(restore) => {
            return thaw::stage(&restore, link).and_then(|()| control::send(&control, &Answer::Done));
        }
        Job::Unstage(manifest) => {
            return thaw::unstage(&manifest).and_then(|()| control::send(&control, &Answer::Done));
        }
        Job::Check(manifest) => {
            return thaw::check(&manifest).and_then(|_| control::send(&control, &Answer::Done));
        }
        Job::Probe => {
            machine::create_vm(&machine::open_kvm()?)?;
            let userfaultfd_refusal = Pager::new().err().map(|error| error.to_string());
            return control::send(&control, &Answer::Host { userfaultfd_refusal });
        }
    };
    control::send(&control, &Answer::Started { backend })?;
    control::serve(machine, &control)
}

fn receive_job(mut control: &Channel) -> Result<Job, Error> {
    match message::receive(&mut control).host("read the job")? {
        VERSION => message::receive(&mut control).host("read the job"),
        other => Err(Error::Version(other)),
    }
}
