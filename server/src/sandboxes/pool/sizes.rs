//! How a pool's guests are divided among its shares.

use std::time::{Duration, Instant};

/// How long a share counts as being in use.
const RECENT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub struct Demand {
    /// False while the tenant has no such template, or may not start it.
    pub can_fill: bool,
    pub last_use: Option<Instant>,
}

pub fn is_recent(last_use: Option<Instant>, now: Instant) -> bool {
    last_use.is_some_and(|time| now.duration_since(time) < RECENT)
}

/// The shares that are in use get equal parts of `size`, and each that can be filled gets at least one guest.
///
/// Time is counted back from the pool's latest use, so nothing changes in a pool that nobody uses.
pub fn divide(size: usize, demands: &[Demand]) -> Vec<usize> {
    let latest = demands.iter().filter(|demand| demand.can_fill).filter_map(|demand| demand.last_use).max();
    let is_in_use =
        |demand: &Demand| demand.can_fill && latest.is_none_or(|latest| is_recent(demand.last_use, latest));
    let count = demands.iter().filter(|demand| is_in_use(demand)).count();
    let mut parts = (0..count).map(|index| size / count + usize::from(index < size % count));
    let size_of = |demand: &Demand| {
        let part = if is_in_use(demand) { parts.next() } else { None };
        part.unwrap_or(0).max(demand.can_fill.into())
    };
    demands.iter().map(size_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn those_in_use_divide_a_pool_and_the_others_keep_one_guest() {
        let start = Instant::now();
        let used =
            |minute: u64| Demand { can_fill: true, last_use: Some(start + Duration::from_secs(60 * minute)) };
        let unused = Demand { can_fill: true, last_use: None };
        let missing = Demand { can_fill: false, ..used(60) };
        assert_eq!(divide(5, &[unused]), [5]);
        assert_eq!(divide(5, &[unused, missing, unused]), [3, 0, 2]);
        assert_eq!(divide(1, &[unused, unused]), [1, 1]);
        assert_eq!(divide(4, &[unused, used(0), missing]), [1, 4, 0]);
        assert_eq!(divide(4, &[used(0), used(11), used(20)]), [1, 2, 2]);
        assert_eq!(divide(4, &[missing]), [0]);
    }
}
