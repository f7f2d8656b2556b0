//! The main thread of a running monitor. It serves the devices and the supervisor's commands in turn, so
//! no request is ever half done when a command runs.

use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use event_manager::{EventManager, EventOps, Events, MutEventSubscriber, SubscriberOps};
use thawbox_protocol::link::Channel;
use thawbox_protocol::message::{self, CHUNK};
use thawbox_protocol::monitor::{Answer, Command, Space};
use thawbox_snapshot::{ChangeSink, PAGE, Page, Pages};

use crate::devices::Doorbell;
use crate::error::{Error, HostContext};
use crate::jail::Seal;
use crate::machine::Machine;

pub fn send(mut control: &Channel, answer: &Answer) -> Result<(), Error> {
    message::send(&mut control, answer).host("answer the supervisor")
}

/// Applies this thread's `seal`, sends the answer `started`, and runs `machine` until something fails.
pub fn serve((machine, started): (Machine, Answer), mut control: &Channel, seal: Seal) -> Result<(), Error> {
    // If it were dropped, a doorbell's last owner could be the stream's thread, which may not close a file.
    let mut events = EventManager::<Arc<Mutex<dyn MutEventSubscriber>>>::new()
        .map(ManuallyDrop::new)
        .map_err(io::Error::other)
        .host("create the event loop")?;
    let commands = Doorbell::new()?;
    let waker = Waker::from(Arc::clone(&commands));
    events.add_subscriber(Arc::new(Mutex::new(CommandBell(commands))));
    for device in machine.devices.virtio() {
        events.add_subscriber(Arc::clone(device) as _);
    }
    seal.apply();
    send(control, &started)?;
    let mut paused = false;
    loop {
        if !paused && control.poll_readable(&Context::from_waker(&waker)).is_pending() {
            events.run().map_err(io::Error::other).host("wait for events")?;
            continue;
        }
        match (message::receive(&mut control).host("read a command")?, paused) {
            (Command::Pause, false) => {
                machine.vcpus.pause()?;
                paused = true;
            }
            (Command::Resume, true) => {
                machine.vcpus.resume();
                paused = false;
            }
            (Command::Save, true) => save(&machine, control)?,
            (Command::Keep, _) => {
                machine.space.ram.keep();
                machine.devices.disk().keep();
            }
            (Command::Usage, _) => send(control, &Answer::Usage(machine.gauges.read(&machine.devices)?))?,
            (Command::Halt, _) => {
                if !std::mem::replace(&mut paused, true) {
                    machine.vcpus.pause()?;
                }
                send(control, &Answer::Usage(machine.gauges.read(&machine.devices)?))?;
            }
            (Command::SkipTime(time), true) => machine.skip_time(time)?,
            (Command::Counters, true) => send(control, &Answer::Counters(machine.counters()?))?,
            (Command::WorkingSet, true) => {
                let (read, written) = machine.space.ram.touched()?;
                let image = machine.space.image.resident()?;
                let [read, written, image] = [read, written, image].map(|set: Pages| set.runs().collect());
                send(control, &Answer::WorkingSet { read, written, image })?;
            }
            (command, _) => return Err(Error::Bug(format!("{command:?} came out of turn"))),
        }
    }
}

/// Makes the event loop return when a command arrives.
struct CommandBell(Arc<Doorbell>);

impl MutEventSubscriber for CommandBell {
    fn init(&mut self, operations: &mut EventOps) {
        self.0.subscribe(operations);
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {}
}

fn save(machine: &Machine, control: &Channel) -> Result<(), Error> {
    let state = machine.save()?;
    let mut memory = ChangeStream::new(control, Space::Memory);
    machine.space.ram.save(&mut memory)?;
    memory.flush().host("send the guest's memory")?;
    let mut disk = ChangeStream::new(control, Space::Disk);
    machine.devices.disk().save(&mut disk).and_then(|()| disk.flush()).host("send the guest's disk")?;
    send(control, &Answer::State(state.into()))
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
