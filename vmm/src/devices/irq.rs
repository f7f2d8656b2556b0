//! Interrupts from a device to the guest, and notifications from the guest to a device.

use std::sync::Arc;
use std::task::Wake;

use event_manager::{EventOps, EventSet, Events};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::arch::IoApic;
use crate::error::{Error, HostContext};
use crate::failure::fail;

/// Interrupts the guest.
pub type Interrupt = Box<dyn Fn() + Send>;

/// An edge on a line of the IO-APIC.
pub fn interrupt_line(io_apic: &Arc<IoApic>, line: u32) -> Interrupt {
    let io_apic = Arc::clone(io_apic);
    Box::new(move || io_apic.raise(line))
}

/// Wakes the event loop. KVM rings it for the guest, and a mux's channels use it as their waker.
pub struct Doorbell(EventFd);

impl Doorbell {
    pub fn new() -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self(EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).host("create an eventfd")?)))
    }

    pub fn event(&self) -> &EventFd {
        &self.0
    }

    pub fn ring(&self) {
        let _ = self.0.write(1);
    }

    /// Each ring is an edge, so the count never has to be read back.
    pub fn subscribe(&self, operations: &mut EventOps) {
        let added = operations.add(Events::new(&self.0, EventSet::IN | EventSet::EDGE_TRIGGERED));
        added.map_err(std::io::Error::other).host("watch an eventfd").unwrap_or_else(|error| fail(error));
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
