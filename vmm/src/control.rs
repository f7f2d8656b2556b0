//! The main thread of a running monitor. It serves the devices and the supervisor's commands in turn, so
//! no request is ever half done when a command runs.

use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use event_manager::{EventManager, EventOps, Events, MutEventSubscriber, SubscriberOps};
use thawbox_pager::Touched;
use thawbox_protocol::message::{self, CHUNK};
use thawbox_protocol::monitor::{Answer, Command, Space};
use thawbox_protocol::mux::Channel;
use thawbox_snapshot::{ChangeSink, PAGE, Page, Pages};

use crate::devices::Doorbell;
use crate::error::{Error, HostContext};
use crate::jail::SeccompGuard;
use crate::supervisor::SupervisorLink;
use crate::vm::Vm;

/// Applies this thread's `seccomp` filter, sends the answer `started`, and runs `vm` until something fails.
pub fn serve(
    vm: Vm,
    started: &Answer,
    supervisor: &SupervisorLink,
    seccomp: SeccompGuard,
) -> Result<(), Error> {
    // If it were dropped, a doorbell's last owner could be the stream's thread, which may not close a file.
    let mut events = EventManager::<Arc<Mutex<dyn MutEventSubscriber>>>::new()
        .map(ManuallyDrop::new)
        .map_err(io::Error::other)
        .host("create the event loop")?;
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
            // A supervisor that has given up on a save cannot know whether its `Pause` was sent.
            (Command::Pause, true) | (Command::Resume, false) => {}
            (Command::Save, true) => save(&vm, supervisor)?,
            (Command::CommitSave, _) => {
                vm.space.ram.commit_save();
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
            (Command::WorkingSet, _) => supervisor.answer(&while_paused(&vm, paused, working_set)?)?,
            (command, false) => return Err(Error::Bug(format!("{command:?} needs a paused VM"))),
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
    let Touched { read, written } = vm.space.ram.touched()?;
    let image = vm.space.image.resident()?;
    let [read, written, image] = [read, written, image].map(|set: Pages| set.runs().collect());
    Ok(Answer::WorkingSet { read, written, image })
}

/// Makes the event loop return when a command arrives.
struct CommandWaker(Arc<Doorbell>);

impl MutEventSubscriber for CommandWaker {
    fn init(&mut self, operations: &mut EventOps) {
        self.0.subscribe(operations);
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {}
}

fn save(vm: &Vm, supervisor: &SupervisorLink) -> Result<(), Error> {
    let state = vm.save()?;
    let mut memory = ChangeStream::new(&supervisor.control, Space::Memory);
    vm.space.ram.save(&mut memory)?;
    memory.flush().host("send the guest's memory")?;
    let mut disk = ChangeStream::new(&supervisor.control, Space::Disk);
    vm.devices.disk().save(&mut disk).and_then(|()| disk.flush()).host("send the guest's disk")?;
    supervisor.answer(&Answer::State(state.into()))
}

/// Joins neighbouring changes into answers, and small answers into large writes.
struct ChangeStream<'a> {
    output: io::BufWriter<&'a Channel>,
    space: Space,
    run: Range<u64>,
    /// The content of `run`. It is empty for a run of zeros.
    content: Vec<u8>,
}

impl<'a> ChangeStream<'a> {
    fn new(control: &'a Channel, space: Space) -> Self {
        Self { output: io::BufWriter::with_capacity(CHUNK, control), space, run: 0..0, content: Vec::new() }
    }

    /// Ends the current run, and starts an empty one at `next`.
    fn restart(&mut self, next: u64) -> io::Result<()> {
        let run = std::mem::replace(&mut self.run, next..next);
        if !run.is_empty() {
            let answer = if self.content.is_empty() { Answer::Zeros } else { Answer::Pages };
            message::send(&mut self.output, &answer(self.space, run))?;
            self.output.write_all(&self.content)?;
            self.content.clear();
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.restart(0)?;
        self.output.flush()
    }
}

impl ChangeSink for ChangeStream<'_> {
    fn changed(&mut self, number: u64, content: &Page) -> io::Result<()> {
        if number != self.run.end || self.content.is_empty() || self.content.len() + PAGE > 2 * CHUNK {
            self.restart(number)?;
        }
        self.content.extend_from_slice(content);
        self.run.end += 1;
        Ok(())
    }

    fn zeroed(&mut self, pages: Range<u64>) -> io::Result<()> {
        if pages.start != self.run.end || !self.content.is_empty() {
            self.restart(pages.start)?;
        }
        self.run.end = pages.end;
        Ok(())
    }
}
