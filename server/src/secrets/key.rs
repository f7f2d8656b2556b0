//! The key with which a single server encrypts its tenants' secrets. A cluster uses its own.

use std::io::ErrorKind;
use std::path::Path;
use std::{env, fs};

use thawbox_api::id::random_hex;
use thawbox_cluster::MasterKey;
use thawbox_state::Home;
use thawbox_store::{AtomicFile, IoContext};

use crate::error::Error;

const VARIABLE: &str = "THAWBOX_SECRETS_KEY";
const KEY_BYTES: usize = 32;

/// The one in the environment, or else in the home folder. Fails if an earlier server has used another.
pub fn load_key(home: &Home) -> Result<MasterKey, Error> {
    let path = home.path().join("secrets.key");
    let (source, text) = match env::var(VARIABLE).ok().filter(|text| !text.is_empty()) {
        Some(text) => (VARIABLE.into(), text),
        None => (format!("{path:?}"), read_or_create(&path, random_hex(KEY_BYTES)?)?),
    };
    let key = MasterKey::new(&text, "").map_err(|problem| Error::Invalid(format!("{source}: {problem}")))?;
    let path = home.path().join("secrets.key-id");
    if read_or_create(&path, key.id())?.trim() != key.id() {
        return Err(Error::Invalid(format!(
            "the tenants' secrets are encrypted with another key than that in {source}: set {VARIABLE} to the earlier \
             one, or remove {path:?} to start without those secrets"
        )));
    }
    Ok(key)
}

fn read_or_create(path: &Path, new: String) -> Result<String, thawbox_api::Error> {
    Ok(match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            AtomicFile::write_whole(path, new.as_bytes()).map(|()| new)?
        }
        read => read.io_context("read", path)?,
    })
}
