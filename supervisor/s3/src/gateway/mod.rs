//! Serves a guest's file operations on the S3 prefixes that it has been granted. No request is trusted.

mod attributes;
mod audit;
mod blocks;
mod failure;
mod folder;
mod mount;
mod path;
mod quota;
mod rename;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use audit::{Access, AuditHook};
use failure::Failure;
use mount::Mount;
use rustix::io::Errno;
use thawbox_guest_protocol::s3::{Op, Reply, Request};
use thawbox_protocol::message;

use crate::conditions::PROBE;
use crate::{Bucket, Role, Scope, Service, listing, lock};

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

/// Serves the S3 mounts of one sandbox.
pub struct Gateway {
    service: Arc<Service>,
    mounts: BTreeMap<String, Mount>,
    report: Arc<dyn Fn(&str) + Send + Sync>,
    reported: Mutex<BTreeSet<String>>,
    /// Bytes read and written.
    bytes_transferred: Mutex<[u64; 2]>,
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
                Some(role) => Bucket::with_role(service.clone(), role.clone(), &grant.scope),
                None => Bucket::new(service.clone(), &grant.scope.bucket),
            };
            (grant.name.clone(), Mount::new(bucket, grant, refresh))
        };
        Self {
            service: service.clone(),
            mounts: grants.into_iter().map(mount).collect(),
            report,
            reported: Mutex::default(),
            bytes_transferred: Mutex::default(),
        }
    }

    /// Calls `gate` before each request to the store, retries included. It can hold them back by blocking.
    pub fn set_gate(&self, gate: impl Fn() + Send + Sync + 'static) {
        self.service.gate.get_or_init(|| Box::new(gate));
    }

    /// Answers requests until the connection ends or a request cannot be decoded.
    pub fn serve(
        &self,
        input: impl Read + Send,
        mut output: impl Write,
        audit: &dyn AuditHook,
    ) -> io::Result<()> {
        let mut input = BufReader::new(input);
        loop {
            let request: Request = message::receive(&mut input)?;
            let size = if let Op::Write { size, .. } = request.op { size } else { 0 };
            let mut body = input.by_ref().take(size);
            let mount = self.mounts.get(&request.mount);
            let audit_id = audit.begin(Access::of(&request, mount.map(|mount| &mount.grant.scope)));
            let outcome = match (audit_id, mount) {
                (None, _) => Err(Failure::from(Errno::IO)),
                (_, None) => Err(Failure::from(Errno::STALE)),
                (Some(_), Some(mount)) => mount.execute(&request.path, request.op, &mut body),
            };
            let error = outcome.as_ref().err().map(|failure| io::Error::from(failure.errno()).to_string());
            if let Some(audit_id) = audit_id {
                audit.finish(audit_id, error);
            }
            if let Ok((_, data)) = &outcome {
                let mut bytes_transferred = lock(&self.bytes_transferred);
                *bytes_transferred =
                    [bytes_transferred[0] + data.len() as u64, bytes_transferred[1].saturating_add(size)];
            }
            io::copy(&mut body, &mut io::sink())?;
            let (reply, data) = outcome.unwrap_or_else(|failure| (self.error_reply(&failure), Vec::new()));
            output.write_all(&[message::encode(&reply)?, data].concat())?;
        }
    }

    /// Does one operation that no guest has asked for. `body` has a write's content. A failure of the store is an
    /// error with no number.
    pub fn execute(&self, request: Request, body: &mut (dyn Read + Send)) -> io::Result<Reply> {
        let mount = self.mounts.get(&request.mount).ok_or(Errno::STALE)?;
        match mount.execute(&request.path, request.op, body) {
            Ok((reply, _)) => Ok(reply),
            Err(failure) => Err(failure.reason().map_or_else(|| failure.errno().into(), io::Error::other)),
        }
    }

    /// Gets each mount's credentials, so that its first use need not wait for them. It blocks.
    pub fn fetch_credentials(&self) -> Result<(), crate::Error> {
        self.mounts.values().try_for_each(|mount| mount.bucket.fetch_credentials())
    }

    /// Fails unless the first mount of each bucket can be listed. It blocks.
    pub fn check(&self) -> Result<(), crate::Error> {
        let mut buckets = BTreeSet::new();
        let mut mounts = self.mounts.values().filter(|mount| buckets.insert(&mount.grant.scope.bucket));
        mounts.try_for_each(|mount| {
            listing::list(&mount.bucket, &format!("{}{PROBE}", mount.prefix()), "", true).map(drop)
        })
    }

    /// How many requests have been sent to the store and its STS, retries included.
    pub fn requests(&self) -> u64 {
        self.service.requests()
    }

    /// How many bytes the guest has read, and how many it has written.
    pub fn bytes_transferred(&self) -> [u64; 2] {
        *lock(&self.bytes_transferred)
    }

    /// What each mount holds whose quota has been measured, by name.
    pub fn quotas(&self) -> Vec<(String, u64)> {
        self.mounts.iter().filter_map(|(name, mount)| Some((name.clone(), mount.quota.used()?))).collect()
    }

    /// Tries once more to abort the uploads that failed while the store could not be reached.
    pub fn abort_failed_uploads(&self) {
        for mount in self.mounts.values() {
            mount.uploader.abort_abandoned();
        }
    }

    /// Also reports a failure of the store to the operator, once for each distinct reason.
    fn error_reply(&self, failure: &Failure) -> Reply {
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
