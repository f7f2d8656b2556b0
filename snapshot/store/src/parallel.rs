//! Runs I/O-bound jobs on a few threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

const THREADS: usize = 8;

/// Runs `job` on each item, a few at a time, and returns the results in order. None begins after a failure.
pub fn in_parallel<T: Sync, R: Send, E: Send>(
    items: &[T],
    job: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let taken = AtomicUsize::new(0);
    let next = || {
        let index = taken.fetch_add(1, Relaxed);
        Some((index, items.get(index)?))
    };
    let work = || {
        let run = |(index, item)| (index, job(item).inspect_err(|_| taken.store(items.len(), Relaxed)));
        std::iter::from_fn(next).map(run).collect::<Vec<_>>()
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..THREADS.min(items.len())).map(|_| scope.spawn(work)).collect();
        let joined = workers.into_iter().map(|worker| worker.join());
        joined.flat_map(|done| done.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_keep_their_order_and_a_failure_is_not_lost() {
        let items: Vec<u32> = (0..100).collect();
        assert_eq!(in_parallel(&items, |item| Ok::<_, u32>(*item)), Ok(items.clone()));
        assert_eq!(in_parallel(&items, |item| if *item == 57 { Err(57) } else { Ok(()) }), Err(57));
    }
}
