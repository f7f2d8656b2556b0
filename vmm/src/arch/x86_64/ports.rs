//! The I/O ports: a serial port, and the keyboard controller's reset line.

/// Tells Linux to log to the serial port, and to end the VM through the reset line when it panics.
pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 reboot=k panic=-1";

const COM1: u16 = 0x3f8;
const SERIAL_REGISTERS: u16 = 8;
const I8042_COMMAND: u16 = 0x64;
const I8042_RESET: u8 = 0xfe;

/// The register of the serial port that `port` addresses, if any.
pub fn serial_register(port: u16) -> Option<u8> {
    port.checked_sub(COM1).filter(|register| *register < SERIAL_REGISTERS).map(|register| register as u8)
}

/// Whether writing `data` to `port` asks for a reset of the VM.
pub fn is_reset(port: u16, data: &[u8]) -> bool {
    port == I8042_COMMAND && data == [I8042_RESET]
}
