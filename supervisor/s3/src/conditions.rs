//! Finds out whether a store honours conditional writes. Some accept the headers and overwrite all the same.

use std::sync::OnceLock;

use crate::upload::PART_BYTES;
use crate::{Bucket, Error, Precondition, Uploader};

/// The prefix of the name of the object that a probe writes and removes. Mounts hide such names.
pub(crate) const PROBE: &str = ".thawbox-probe-";
/// No object has this ETag.
const WRONG_VERSION: &str = "00000000000000000000000000000000";

/// For each way to upload that has been probed, a header that the store ignores, if there is one.
#[derive(Default)]
pub(crate) struct Probes {
    single: OnceLock<Option<&'static str>>,
    multipart: OnceLock<Option<&'static str>>,
}

impl Probes {
    /// Fails unless the store honours the conditions on an upload of `size` bytes. The first call for each way to
    /// upload probes the store, under `prefix`. A probe that fails is repeated by the next call.
    pub fn require_conditional_writes(
        &self,
        bucket: &Bucket,
        uploader: &Uploader,
        prefix: &str,
        size: u64,
    ) -> Result<(), Error> {
        probe_once(&self.single, bucket, prefix, |key, precondition| {
            let call = bucket.put_call(key, &[], &[]).with_headers(bucket.new_object_headers(key));
            bucket.send(&call.with_headers(precondition.header())).map(drop)
        })?;
        if size > PART_BYTES {
            probe_once(&self.multipart, bucket, prefix, |key, precondition| {
                uploader.upload_in_parts(key, &mut &[0][..], 1, precondition).map(drop)
            })?;
        }
        Ok(())
    }
}

fn probe_once(
    known: &OnceLock<Option<&'static str>>,
    bucket: &Bucket,
    prefix: &str,
    write: impl Fn(&str, Precondition) -> Result<(), Error>,
) -> Result<(), Error> {
    if known.get().is_none() {
        // A key of its own, so that other sandboxes' probes cannot change the outcome.
        let key = format!("{prefix}{PROBE}{:016x}", fastrand::u64(..));
        bucket.put(&key, &[], Precondition::Anything)?;
        let outcome = find_ignored_header(|precondition| write(&key, precondition));
        // An empty, hidden object that stays behind is no reason to refuse the guest's write.
        if let Err(error) = bucket.delete(&key) {
            tracing::debug!(%error, key, "cannot remove the probe for conditional writes");
        }
        let ignored = outcome?;
        known.get_or_init(|| ignored);
    }
    match known.get() {
        Some(Some(header)) => Err(Error::NoConditionalWrites(header)),
        _ => Ok(()),
    }
}

/// `write` replaces an object that exists, so each of these conditions should stop it.
fn find_ignored_header(
    write: impl Fn(Precondition) -> Result<(), Error>,
) -> Result<Option<&'static str>, Error> {
    for (header, precondition) in
        [("If-None-Match", Precondition::Absent), ("If-Match", Precondition::Version(WRONG_VERSION))]
    {
        match write(precondition) {
            Err(error) if error.status() == Some(412) => {}
            Err(error) if error.status() != Some(501) => return Err(error),
            _ => return Ok(Some(header)),
        }
    }
    Ok(None)
}
