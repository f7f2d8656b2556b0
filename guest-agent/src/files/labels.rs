//! A file's labels: its extended attributes `user.e2b.KEY`.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;
use thawbox_guest_protocol::files::{MAX_LABEL_BYTES, MAX_LABELS};

use crate::failure::{Context, invalid};

const PREFIX: &str = "user.e2b.";
/// The kernel's limit on an attribute's name, less the prefix.
const MAX_KEY_BYTES: usize = 255 - PREFIX.len();

/// Those that can be read, as far as they are within the limits.
pub fn read(path: &Path) -> Vec<(String, String)> {
    let names = fetch(fs::listxattr_query(path), |buffer| fs::listxattr(path, buffer)).unwrap_or_default();
    let labels = label_names(&names).take(MAX_LABELS).filter_map(|name| {
        let value = fetch(fs::getxattr_query(path, name), |buffer| fs::getxattr(path, name, buffer)).ok()?;
        Some([&name[PREFIX.len()..], &value].map(|text| String::from_utf8_lossy(text).into_owned()).into())
    });
    let mut total = 0;
    let fits = |(key, value): &(String, String)| {
        total += key.len() + value.len();
        total <= MAX_LABEL_BYTES
    };
    labels.take_while(fits).collect()
}

/// Refuses labels that could not be read back.
pub fn check(labels: &[(String, String)]) -> io::Result<()> {
    let total: usize = labels.iter().map(|(key, value)| key.len() + value.len()).sum();
    if labels.len() > MAX_LABELS || total > MAX_LABEL_BYTES {
        return Err(invalid(format!(
            "a file can have {MAX_LABELS} labels, of {MAX_LABEL_BYTES} bytes in all"
        )));
    }
    if labels.iter().any(|(key, _)| !(1..=MAX_KEY_BYTES).contains(&key.len()) || key.contains('\0')) {
        return Err(invalid(format!("a label's key must have 1 to {MAX_KEY_BYTES} bytes, and no NUL")));
    }
    Ok(())
}

/// Makes `labels` the file's only ones. If one cannot be set, the old ones are put back.
pub fn replace(file: &File, labels: &[(String, String)]) -> io::Result<()> {
    let names = match fetch(fs::flistxattr_query(file), |buffer| fs::flistxattr(file, buffer)) {
        Err(Errno::NOTSUP | Errno::NOSYS) => Vec::new(),
        names => names?,
    };
    let value = |name| fetch(fs::fgetxattr_query(file, name), |buffer| fs::fgetxattr(file, name, buffer));
    let old: Vec<_> = label_names(&names).filter_map(|name| Some((name, value(name).ok()?))).collect();
    label_names(&names).try_for_each(|name| fs::fremovexattr(file, name)).cannot("remove a label")?;
    let name = |key: &str| format!("{PREFIX}{key}");
    let outcome = labels.iter().try_for_each(|(key, value)| {
        fs::fsetxattr(file, name(key), value.as_bytes(), XattrFlags::empty())
            .cannot(format_args!("set the label {key:?}"))
    });
    if outcome.is_err() {
        for (key, _) in labels {
            let _ = fs::fremovexattr(file, name(key));
        }
        for (name, value) in old {
            let _ = fs::fsetxattr(file, name, &value, XattrFlags::empty());
        }
    }
    outcome
}

fn label_names(names: &[u8]) -> impl Iterator<Item = &[u8]> {
    names.split(|byte| *byte == 0).filter(|name| name.starts_with(PREFIX.as_bytes()))
}

/// Has `call` fill a buffer of the `length` that was found for it.
fn fetch(
    length: rustix::io::Result<usize>,
    call: impl Fn(&mut [u8]) -> rustix::io::Result<usize>,
) -> rustix::io::Result<Vec<u8>> {
    let mut buffer = vec![0; length?];
    if !buffer.is_empty() {
        let length = call(&mut buffer)?;
        buffer.truncate(length);
    }
    Ok(buffer)
}
