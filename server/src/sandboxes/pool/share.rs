//! The guests that a pool keeps for one tenant, with one set of volumes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use thawbox_api::config::Volume;
use thawbox_api::{Error, SandboxSpec};
use thawbox_client::spawn::{PooledVm, VmKind};
use thawbox_protocol::lock;
use thawbox_supervisor::Node;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::sizes::Demand;
use crate::tenants::{SandboxRequest, Tenants};

/// It doubles with each failure in a row.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);
const MAX_REFILL_DELAY: Duration = Duration::from_millis(500);
const NO_TEMPLATE: &str = "the tenant has no image or snapshot of that name; the pool fills once it has";

pub struct Share {
    pub tenant: String,
    pub volumes: Vec<Volume>,
    template: String,
    /// One that gets those volumes. Its source is looked up anew at each review.
    request: SandboxRequest,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// What all of `guests` are, or else why there can be none. It is `None` until the first review.
    target: Option<Result<Arc<Target>, String>>,
    guests: VecDeque<PooledVm>,
    size: usize,
    last_use: Option<Instant>,
    /// How long its last guest took to start.
    start_time: Duration,
    /// When the last start failed, and how long the next one waits.
    retry: Option<(Instant, Duration)>,
    is_claimed: bool,
    is_closed: bool,
}

struct Target {
    spec: SandboxSpec,
    kind: VmKind,
}

impl Share {
    pub fn new(template: &str, tenant: &str, request: SandboxRequest, volumes: Vec<Volume>) -> Arc<Self> {
        Arc::new(Self {
            tenant: tenant.into(),
            volumes,
            template: template.into(),
            request,
            state: Mutex::default(),
            changed: Notify::new(),
        })
    }

    pub fn count(&self) -> usize {
        lock(&self.state).guests.len()
    }

    /// How many guests it should have.
    pub fn size(&self) -> usize {
        lock(&self.state).size
    }

    /// Why it does not fill, for its tenant.
    pub fn problem(&self) -> Option<String> {
        let state = lock(&self.state);
        let failure = state.retry.map(|_| "its guests do not start: the server's log has the cause".into());
        state.target.clone().and_then(Result::err).or(failure)
    }

    pub fn is_of(&self, kind: &VmKind) -> bool {
        lock(&self.state).is_of(kind)
    }

    pub fn last_use(&self) -> Option<Instant> {
        lock(&self.state).last_use
    }

    pub fn note_use(&self) {
        lock(&self.state).last_use = Some(Instant::now());
    }

    pub fn take(&self, kind: &VmKind) -> Option<PooledVm> {
        let mut state = lock(&self.state);
        if !state.is_of(kind) {
            return None;
        }
        let guest = std::iter::from_fn(|| state.guests.pop_front()).find(PooledVm::is_waiting)?;
        state.last_use = Some(Instant::now());
        self.changed.notify_one();
        Some(guest)
    }

    pub fn take_all(&self) -> VecDeque<PooledVm> {
        std::mem::take(&mut lock(&self.state).guests)
    }

    /// Drops the guests that have died, and all of them if the template has been replaced or removed.
    pub fn review(&self, node: &Node, tenants: &Tenants) -> Demand {
        let found = self.find_target(node, tenants);
        let mut state = lock(&self.state);
        let is_unchanged = match (&found, &state.target) {
            (Ok(target), _) => state.is_of(&target.kind),
            (Err(problem), Some(Err(known))) => problem == known,
            (Err(_), _) => false,
        };
        let can_fill = found.is_ok();
        if !is_unchanged {
            if let Err(reason) = &found {
                tracing::warn!(template = self.template, tenant = self.tenant, reason, "pool_waiting");
            }
            state.target = Some(found.map(Arc::new));
            state.guests.clear();
            state.retry = None;
        }
        state.guests.retain(PooledVm::is_waiting);
        Demand { can_fill, last_use: state.last_use }
    }

    fn find_target(&self, node: &Node, tenants: &Tenants) -> Result<Target, String> {
        let source = tenants.templates(&self.tenant).find(&self.template).map_err(|_| NO_TEMPLATE)?;
        let request = SandboxRequest { source, ..self.request.clone() };
        let (spec, _) = tenants.grant(&self.tenant, &request).map_err(|error| error.message)?;
        Ok(Target { kind: VmKind::of(node, &spec).map_err(|error| error.to_string())?, spec })
    }

    pub fn resize(&self, size: usize) {
        let mut state = lock(&self.state);
        state.size = size;
        state.guests.truncate(size);
        if state.wanted().is_some() {
            self.changed.notify_one();
        }
    }

    /// Ends its guests, and [`Self::keep_full`].
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        state.guests.clear();
        self.changed.notify_one();
    }

    /// True for the first caller, who is to run [`Self::keep_full`].
    pub fn claim(&self) -> bool {
        !std::mem::replace(&mut lock(&self.state).is_claimed, true)
    }

    /// Fails only for an image. A tenant's snapshot must not keep the server from starting.
    pub async fn fill_first(&self, node: &Node) -> Result<(), Error> {
        let is_of_image =
            lock(&self.state).wanted().is_some_and(|target| target.spec.config().from.is_none());
        match self.fill(node).await {
            Err(error) if is_of_image => return Err(error),
            Err(error) => self.note_failure(&error),
            Ok(()) => {}
        }
        Ok(())
    }

    pub async fn keep_full(&self, node: &Node) {
        while !lock(&self.state).is_closed {
            self.changed.notified().await;
            // A new sandbox's first command gets the CPU first. The slower the host, the longer that takes.
            let delay = MAX_REFILL_DELAY.min(lock(&self.state).start_time);
            sleep(delay).await;
            if let Err(error) = self.fill(node).await {
                self.note_failure(&error);
            }
        }
    }

    async fn fill(&self, node: &Node) -> Result<(), Error> {
        loop {
            let Some(target) = lock(&self.state).wanted() else { return Ok(()) };
            let began = Instant::now();
            let started = PooledVm::start(node, &target.spec).await;
            // Its template has been replaced or removed meanwhile, which the next review finds.
            if !VmKind::of(node, &target.spec).is_ok_and(|kind| kind == target.kind) {
                return Ok(());
            }
            let guest = started?;
            let mut state = lock(&self.state);
            state.start_time = began.elapsed();
            state.retry = None;
            if state.wanted().is_some_and(|wanted| wanted.kind == target.kind) {
                state.guests.push_back(guest);
            }
        }
    }

    fn note_failure(&self, error: &Error) {
        tracing::error!(template = self.template, tenant = self.tenant, %error, "pool_short");
        let mut state = lock(&self.state);
        let delay = state.retry.map_or(FIRST_RETRY_DELAY, |(_, delay)| MAX_RETRY_DELAY.min(2 * delay));
        state.retry = Some((Instant::now(), delay));
    }
}

impl State {
    fn is_of(&self, kind: &VmKind) -> bool {
        matches!(&self.target, Some(Ok(target)) if target.kind == *kind)
    }

    /// The guest to start now, if there is one.
    fn wanted(&self) -> Option<Arc<Target>> {
        let is_due = self.retry.is_none_or(|(failed, delay)| failed.elapsed() >= delay);
        let is_short = !self.is_closed && self.guests.len() < self.size;
        self.target.as_ref()?.as_ref().ok().filter(|_| is_due && is_short).cloned()
    }
}
