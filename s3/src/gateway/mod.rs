//! Serves a guest's requests about the prefixes that it has been granted. Nothing that it says is trusted.

mod attributes;
mod blocks;
mod failure;
mod folder;
mod mount;
mod path;
mod quota;
mod rename;
mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use failure::Failure;
use mount::Mount;
use rustix::io::Errno;
use thawbox_protocol::message;
use thawbox_protocol::objects::{Op, Reply, Request};
pub use witness::{Access, Witness};

use crate::{Bucket, Role, Scope, Service, lock};

/// How many different failures of the store the operator is told about.
const MAX_REPORTS: usize = 8;

/// A prefix that a guest may use.
#[derive(Clone, Debug)]
pub struct Grant {
    /// What the guest calls it.
    pub name: String,
    /// Where it is, and whether it may be changed.
    pub scope: Scope,
    /// The most bytes that it may hold.
    pub quota: Option<u64>,
    /// Whether every file may be run.
    pub executable: bool,
}

/// One sandbox's way to its mounts.
pub struct Gateway {
    service: Arc<Service>,
    mounts: BTreeMap<String, Mount>,
    report: Arc<dyn Fn(&str) + Send + Sync>,
    reported: Mutex<BTreeSet<String>>,
    /// Bytes read and written.
    moved: Mutex<[u64; 2]>,
}

impl Gateway {
    /// Makes no request. Without a `role`, the operator's own credentials are used for every mount.
    /// What others store is seen within `refresh`, and `report` hears of the store's failures.
    pub fn new(
        service: &Arc<Service>,
        role: Option<&Role>,
        grants: Vec<Grant>,
        refresh: Duration,
        report: Arc<dyn Fn(&str) + Send + Sync>,
    ) -> Self {
        let mount = |grant: Grant| {
            let bucket = match role {
                Some(role) => Bucket::confined(service.clone(), role.clone(), &grant.scope),
                None => Bucket::new(service.clone(), &grant.scope.bucket),
            };
            (grant.name.clone(), Mount::new(bucket, grant, refresh))
        };
        Self {
            service: service.clone(),
            mounts: grants.into_iter().map(mount).collect(),
            report,
            reported: Mutex::default(),
            moved: Mutex::default(),
        }
    }

    /// Answers requests until the connection ends or carries nonsense.
    pub fn serve(
        &self,
        input: impl Read + Send,
        mut output: impl Write,
        witness: &dyn Witness,
    ) -> io::Result<()> {
        let mut input = BufReader::new(input);
        loop {
            let request: Request = message::receive(&mut input)?;
            let size = if let Op::Write { size, .. } = request.op { size } else { 0 };
            let mut body = input.by_ref().take(size);
            let mount = self.mounts.get(&request.mount);
            let ticket = witness.begin(Access::of(&request, mount.map(|mount| &mount.grant.scope)));
            let mount = ticket.ok_or(Errno::IO).and(mount.ok_or(Errno::STALE)).map_err(Failure::from);
            let outcome = mount.and_then(|mount| mount.perform(&request.path, request.op, &mut body));
            let error = outcome.as_ref().err().map(|failure| io::Error::from(failure.errno()).to_string());
            if let Some(ticket) = ticket {
                witness.finish(ticket, error);
            }
            if let Ok((_, data)) = &outcome {
                let mut moved = lock(&self.moved);
                *moved = [moved[0] + data.len() as u64, moved[1].saturating_add(size)];
            }
            io::copy(&mut body, &mut io::sink())?;
            let (reply, data) = outcome.unwrap_or_else(|failure| (self.explain(&failure), Vec::new()));
            output.write_all(&[message::encode(&reply)?, data].concat())?;
        }
    }

    /// Gets each mount's credentials, so that its first use need not wait for them. It blocks.
    pub fn fetch_credentials(&self) -> Result<(), crate::Error> {
        self.mounts.values().try_for_each(|mount| mount.bucket.fetch_credentials())
    }

    /// How many requests have been sent to the store and its STS, retries included.
    pub fn requests(&self) -> u64 {
        self.service.requests()
    }

    /// How many bytes the guest has read, and how many it has written.
    pub fn moved(&self) -> [u64; 2] {
        *lock(&self.moved)
    }

    /// What each mount holds whose quota has been measured, by name.
    pub fn quotas(&self) -> Vec<(String, u64)> {
        self.mounts.iter().filter_map(|(name, mount)| Some((name.clone(), mount.quota.used()?))).collect()
    }

    /// Tries once more to abort the uploads that failed while the store could not be reached.
    pub fn tidy(&self) {
        self.mounts.values().for_each(|mount| mount.bucket.abort_abandoned());
    }

    fn explain(&self, failure: &Failure) -> Reply {
        let reason = failure.reason();
        if let Some(reason) = &reason {
            let mut reported = lock(&self.reported);
            if reported.len() < MAX_REPORTS && reported.insert(reason.clone()) {
                (self.report)(&format!("S3: {reason}"));
            }
        }
        Reply::Failed { errno: failure.errno().raw_os_error(), reason }
    }
}
