//! The main thread of a running monitor. It serves the devices and the supervisor's commands in turn, so
//! no request is ever half done when a command runs.

use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use event_manager::{EventManager, EventOps, Events, MutEventSubscriber, SubscriberOps};
use thawbox_pager::Touched;
use thawbox_protocol::message;
use thawbox_protocol::monitor::{Answer, Command, PageSets};
use thawbox_protocol::mux::Channel;
use thawbox_snapshot::Pages;

use crate::devices::Doorbell;
use crate::error::{Error, HostContext};
use crate::jail::SeccompGuard;
use crate::save::Capture;
use crate::supervisor::SupervisorLink;
use crate::vm::Vm;

/// This many runs of each kind fit in a message, and are far more than a working set has.
const MAX_RUNS: usize = 1 << 16;

type EventLoop = EventManager<Arc<Mutex<dyn MutEventSubscriber>>>;

/// Applies this thread's `seccomp` filter, sends the answer `started`, and runs `vm` until something fails.
pub fn serve(
    vm: Vm,
    started: &Answer,
    supervisor: &SupervisorLink,
    seccomp: SeccompGuard,
) -> Result<(), Error> {
    // If it were dropped, a doorbell's last owner could be the stream's thread, which may not close a file.
    let mut events =
        EventLoop::new().map(ManuallyDrop::new).map_err(io::Error::other).host("create the event loop")?;
    let commands = Doorbell::new()?;
    let waker = Waker::from(Arc::clone(&commands));
    events.add_subscriber(Arc::new(Mutex::new(CommandWaker(commands))));
    for device in vm.devices.virtio() {
        events.add_subscriber(Arc::clone(device) as _);
    }
    seccomp.apply();
    supervisor.answer(started)?;
    let mut control = &supervisor.control;
    let mut paused = false;
    loop {
        if !paused && control.poll_readable(&Context::from_waker(&waker)).is_pending() {
            events.run().map_err(io::Error::other).host("wait for events")?;
            continue;
        }
        match (message::receive(&mut control).host("read a command")?, paused) {
            (Command::Pause, false) => {
                vm.vcpus.pause()?;
                paused = true;
            }
            (Command::Resume, true) => {
                vm.vcpus.resume();
                paused = false;
            }
            (Command::Pause, true) | (Command::Resume, false) => {}
            (Command::Save { resumes, buffer_pages, with_memory }, _) => {
                if !std::mem::replace(&mut paused, !resumes) {
                    vm.vcpus.pause()?;
                }
                let mut capture = Capture::new(&vm, control, buffer_pages, with_memory)?;
                let sent = if resumes {
                    vm.vcpus.resume();
                    capture.send(ServingWriter { control, events: &mut events, waker: &waker })
                } else {
                    capture.send(control)
                };
                sent.host("send the guest's changes")?;
                supervisor.answer(&Answer::Done)?;
            }
            (Command::CommitSave { with_memory }, _) => {
                if with_memory {
                    vm.space.ram.commit_save();
                }
                vm.devices.disk().commit_save();
            }
            (Command::Usage, _) => supervisor.answer(&Answer::Usage(vm.usage.read(&vm.devices)?))?,
            (Command::Halt, _) => {
                if !std::mem::replace(&mut paused, true) {
                    vm.vcpus.pause()?;
                }
                supervisor.answer(&Answer::Usage(vm.usage.read(&vm.devices)?))?;
            }
            (Command::SkipTime(time), true) => vm.skip_time(time)?,
            (Command::Counters, _) => {
                supervisor.answer(&Answer::Counters(while_paused(&vm, paused, Vm::counters)?))?
            }
            (Command::WorkingSet, _) => supervisor.answer(&working_set(&vm)?)?,
            (command, _) => return Err(Error::Bug(format!("{command:?} does not suit the VM's state"))),
        }
    }
}

/// Calls `read` with the vCPUs paused, and leaves them as they were.
fn while_paused<T>(vm: &Vm, is_paused: bool, read: fn(&Vm) -> Result<T, Error>) -> Result<T, Error> {
    if is_paused {
        return read(vm);
    }
    vm.vcpus.pause()?;
    read(vm).inspect(|_| vm.vcpus.resume())
}

fn working_set(vm: &Vm) -> Result<Answer, Error> {
    let Touched { shared, private } = vm.space.ram.mapping().touched()?;
    let image = vm.space.image.touched()?;
    let sets = [shared, private, image.shared.union(&image.private)];
    let [read, written, image] = sets.map(|set: Pages| set.runs().take(MAX_RUNS).collect());
    Ok(Answer::WorkingSet(PageSets { read, written, image }))
}

/// Makes the event loop return when a command arrives.
struct CommandWaker(Arc<Doorbell>);

impl MutEventSubscriber for CommandWaker {
    fn init(&mut self, operations: &mut EventOps) {
        self.0.subscribe(operations);
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {}
}

/// Writes to the supervisor, and serves the devices meanwhile.
struct ServingWriter<'a> {
    control: &'a Channel,
    events: &'a mut EventLoop,
    waker: &'a Waker,
}

impl Write for ServingWriter<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        loop {
            let sent = self.control.poll_send(&Context::from_waker(self.waker), data);
            self.events.run_with_timeout(if sent.is_ready() { 0 } else { -1 }).map_err(io::Error::other)?;
            if let Poll::Ready(sent) = sent {
                return sent;
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
