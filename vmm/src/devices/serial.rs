//! A 16550A serial port, for the kernel's messages. It has no input.

use std::convert::Infallible;
use std::io::{self, Write};
use std::task::{Context, Waker};

use serde::{Deserialize, Serialize};
use thawbox_protocol::monitor::CONSOLE_PORT;
use thawbox_protocol::mux::{Channel, Mux};
use vm_superio::Trigger;
use vm_superio::serial::NoEvents;

use super::irq::Interrupt;
use crate::error::Error;

const MAX_LINE: usize = 256;

pub struct Serial(vm_superio::Serial<Line, NoEvents, Console>);

#[derive(Serialize, Deserialize)]
pub struct SerialState(#[serde(with = "Registers")] vm_superio::SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "vm_superio::SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Serial {
    pub fn new(mux: Mux, interrupt: Interrupt, saved: Option<&SerialState>) -> Result<Self, Error> {
        let state = saved.map(|saved| saved.0.clone()).unwrap_or_default();
        let console = Console { mux, channel: None, line: Vec::new() };
        let port = vm_superio::Serial::from_state(&state, Line(interrupt), NoEvents, console);
        port.map(Self).map_err(|_| Error::BadState("serial port"))
    }

    pub fn save(&self) -> SerialState {
        SerialState(self.0.state())
    }

    pub fn read(&mut self, register: u8) -> u8 {
        self.0.read(register)
    }

    pub fn write(&mut self, register: u8, value: u8) {
        // Neither the line nor the console can fail, and a full loopback FIFO just loses the byte.
        let _ = self.0.write(register, value);
    }
}

struct Line(Interrupt);

impl Trigger for Line {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        (self.0)();
        Ok(())
    }
}

/// Sends whole lines to the supervisor, and drops those that it has no room for.
struct Console {
    mux: Mux,
    channel: Option<Channel>,
    line: Vec<u8>,
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.line.extend_from_slice(bytes);
        if bytes.contains(&b'\n') || self.line.len() >= MAX_LINE {
            self.channel = self.channel.take().or_else(|| self.mux.open(CONSOLE_PORT).ok());
            if let Some(channel) = &self.channel {
                let _ = channel.poll_send(&Context::from_waker(Waker::noop()), &self.line);
            }
            self.line.clear();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
