//! Runs a harness as an ordinary test.

use std::collections::BTreeMap;
use std::panic;
use std::sync::Mutex;

/// As libFuzzer's default.
const MAX_INPUT: usize = 4096;
/// A state that is reached less often than this is as good as untested.
const MIN_VISITS: u64 = 5;

static VISITS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());

/// Notes that an input has got as far as `state`, a name that no other harness uses.
pub fn reached(state: &'static str) {
    if !cfg!(fuzzing) {
        *VISITS.lock().unwrap().entry(state).or_default() += 1;
    }
}

/// Runs `harness` on the bytes of each seed below `seeds`, and fails unless they have [`reached`] all `states`.
pub fn check_seeds(harness: fn(&[u8]), seeds: u64, states: &[&str]) {
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut data = vec![0; random.usize(..=MAX_INPUT)];
        random.fill(&mut data);
        assert!(panic::catch_unwind(|| harness(&data)).is_ok(), "seed {seed} has failed");
    }
    let visits = VISITS.lock().unwrap().clone();
    let counts: Vec<_> =
        states.iter().map(|state| (state, visits.get(state).copied().unwrap_or(0))).collect();
    println!("{counts:?}");
    assert!(counts.iter().all(|(_, count)| *count >= MIN_VISITS), "the inputs are too shallow");
}
