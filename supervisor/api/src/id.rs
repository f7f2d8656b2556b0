//! The ids of sandboxes.

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Error, system_error};

const ID_DIGITS: usize = 12;
/// Anything shorter is too likely to be a name, such as `db`, whose sandbox is gone.
const MIN_PREFIX: usize = 4;

/// An id for a new sandbox.
pub fn new_id() -> Result<String, Error> {
    random_hex(ID_DIGITS / 2)
}

/// Whether `text` has the form of an id, which no name has.
pub fn is_id(text: &str) -> bool {
    text.len() == ID_DIGITS && is_hex(text)
}

/// Whether `text` may stand for an id that begins with it.
pub fn is_id_prefix(text: &str) -> bool {
    (MIN_PREFIX..ID_DIGITS).contains(&text.len()) && is_hex(text)
}

/// The one of `ids` that begins with `prefix`, if any. Several are an error.
pub fn complete_id(prefix: &str, ids: impl IntoIterator<Item = String>) -> Result<Option<String>, Error> {
    let mut matching = Vec::from_iter(ids.into_iter().filter(|id| is_id(id) && id.starts_with(prefix)));
    if let [first, second, ..] = &matching[..] {
        return Err(Error::Invalid(format!(
            "{prefix} begins several ids, such as {first} and {second}: give more of it"
        )));
    }
    Ok(matching.pop())
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// So many random `bytes`, with two hexadecimal digits for each.
pub fn random_hex(bytes: usize) -> Result<String, Error> {
    let mut random = vec![0; bytes];
    getrandom(&mut random[..], GetRandomFlags::empty()).map_err(system_error("get random numbers"))?;
    Ok(random.iter().map(|byte| format!("{byte:02x}")).collect())
}
