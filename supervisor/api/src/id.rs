//! The ids of sandboxes.

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Error, system_error};

const ID_DIGITS: usize = 12;

/// An id for a new sandbox.
pub fn new_id() -> Result<String, Error> {
    random_hex(ID_DIGITS / 2)
}

/// Whether `text` has the form of an id, which no name has.
pub fn is_id(text: &str) -> bool {
    text.len() == ID_DIGITS && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// So many random `bytes`, with two hexadecimal digits for each.
pub fn random_hex(bytes: usize) -> Result<String, Error> {
    let mut random = vec![0; bytes];
    getrandom(&mut random[..], GetRandomFlags::empty()).map_err(system_error("get random numbers"))?;
    Ok(random.iter().map(|byte| format!("{byte:02x}")).collect())
}
