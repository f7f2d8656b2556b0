//! Which sandboxes a listing asks for, and in what order.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use crate::tenants::untagged;
use crate::time::UnixMillis;

pub struct Listing {
    pub has_running: bool,
    pub has_paused: bool,
    pub only_sessions: bool,
    pub metadata: Vec<(String, String)>,
    pub template: Option<String>,
    pub started_after: Option<UnixMillis>,
    pub is_ascending: bool,
    /// The place of the last item of the page before.
    pub after: Option<String>,
    /// How many items are wanted.
    pub count: usize,
}

impl Listing {
    /// Of every sandbox.
    pub fn all() -> Self {
        Self {
            has_running: true,
            has_paused: true,
            only_sessions: false,
            metadata: Vec::new(),
            template: None,
            started_after: None,
            is_ascending: false,
            after: None,
            count: usize::MAX,
        }
    }

    /// The text by which a sandbox is put in order, unless it is not wanted for its template, its start or its place.
    pub fn place(&self, id: &str, template: &str, started: UnixMillis) -> Option<String> {
        let is_wanted = self.template.as_deref().is_none_or(|name| untagged(name) == untagged(template))
            && self.started_after.is_none_or(|since| started >= since);
        let place = is_wanted.then(|| format!("{started:016}-{id}"))?;
        self.after.as_ref().is_none_or(|after| self.order(&place, after).is_gt()).then_some(place)
    }

    pub fn wants(&self, is_session: bool, metadata: &BTreeMap<String, String>) -> bool {
        (is_session || !self.only_sessions)
            && self.metadata.iter().all(|(key, value)| metadata.get(key) == Some(value))
    }

    pub fn wants_state(&self, is_paused: bool) -> bool {
        if is_paused { self.has_paused } else { self.has_running }
    }

    /// Puts items in the order of their places.
    pub fn sort<T>(&self, items: &mut [(String, T)]) {
        items.sort_by(|(left, _), (right, _)| self.order(left, right));
    }

    fn order(&self, left: &str, right: &str) -> Ordering {
        if self.is_ascending { left.cmp(right) } else { right.cmp(left) }
    }
}
