//! Spreads tests over several emulated hosts, since one keeps only one core busy.
//!
//! There is an emulated host for each cache. `THAWBOX_TEST_CACHES` lists values for `XDG_CACHE_HOME`, with
//! colons between them. Without it, all tests use the user's cache.

use std::env;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};

use super::store;

/// Each lane has one reference here, and one for each test that is in it.
static LANES: LazyLock<Mutex<Vec<Arc<PathBuf>>>> = LazyLock::new(|| {
    let caches = env::var_os("THAWBOX_TEST_CACHES").unwrap_or_else(|| store::user_cache_home().into());
    Mutex::new(env::split_paths(&caches).map(Arc::new).collect())
});

thread_local! {
    /// A test has a thread to itself, so it leaves its lane when it ends.
    static LANE: Arc<PathBuf> = {
        let lanes = LANES.lock().unwrap();
        lanes.iter().min_by_key(|lane| Arc::strong_count(lane)).expect("a cache is listed").clone()
    };
}

/// This test's `XDG_CACHE_HOME`: that of the lane which was emptiest when it first asked.
pub(super) fn cache_home() -> PathBuf {
    LANE.with(|lane| lane.to_path_buf())
}
