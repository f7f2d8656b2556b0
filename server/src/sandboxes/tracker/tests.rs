//! With real folders, and this process in the place of each supervisor.

use thawbox_api::id::new_id;
use thawbox_state::{SandboxMeta, SnapshotRecord};

use super::*;
use crate::records::FolderRecords;
use crate::sandboxes::coordinator::SingleHost;
use crate::sandboxes::record::{KeyBinding, ServerRecord};
use crate::secrets::load_key;
use crate::time;

fn tracker() -> (Arc<Tracker>, tempfile::TempDir) {
    let home = tempfile::tempdir().unwrap();
    let node = Node::with_programs_in(home.path()).unwrap().with_home(home.path()).unwrap();
    let records = Arc::new(FolderRecords::open(&node.home).unwrap());
    let vault = Arc::new(Vault::new(records, load_key(&node.home).unwrap()));
    (
        Tracker::new(&node, &Arc::new(Metrics::new(1)), Arc::new(SingleHost), vault, Capacity::new(1, None)),
        home,
    )
}

fn add_paused(tracker: &Arc<Tracker>, session: &str) -> Arc<ManagedSandbox> {
    let stored = include_bytes!("../../../../supervisor/state/fixtures/record-1");
    let locked = tracker.node.sandboxes().create(&new_id().unwrap(), &SandboxMeta::default(), None).unwrap();
    locked.set_paused(&SnapshotRecord::decode(stored, &"the fixture").unwrap(), false).unwrap();
    let binding = Some(KeyBinding { key: Key::Session(session.into()), request: String::new() });
    let record = ServerRecord { tenant: "red".into(), binding, ..ServerRecord::default() };
    let sandbox = ManagedSandbox::new(locked.dir.clone(), record, false, Permits::default());
    locked.release();
    tracker.set_from_folder(&sandbox);
    sandbox
}

fn counts(tracker: &Tracker) -> [usize; 2] {
    [tracker.running.count("red"), tracker.paused.count("red")]
}

#[tokio::test]
async fn a_lookup_notices_a_removal_and_looks_at_no_other_sandbox() {
    let (tracker, _home) = tracker();
    let sandboxes = ["one", "two"].map(|session| add_paused(&tracker, session));
    let key = Key::Session("one".into());
    assert_eq!(tracker.get_by_key("red", &key).unwrap().id, sandboxes[0].id);
    assert!(tracker.get_by_key("blue", &key).is_none());
    for sandbox in &sandboxes {
        tracker.node.sandboxes().lock_paused(&sandbox.id).unwrap().remove("it was removed").unwrap();
    }
    assert!(tracker.get_by_key("red", &key).is_none());
    assert_eq!((counts(&tracker), tracker.registry.counts()), ([0, 1], (0, 1)));
}

#[tokio::test]
async fn a_resume_by_somebody_else_counts_above_the_limit_and_its_crash_is_a_rollback() {
    let (tracker, _home) = tracker();
    let sandbox = add_paused(&tracker, "one");
    let _only_place = tracker.running.take("red", None, 0).unwrap();
    let supervisor = tracker.node.sandboxes().lock_paused(&sandbox.id).unwrap();
    supervisor.set_resumed().unwrap();
    assert!(matches!(tracker.reconcile(&sandbox), SandboxState::Connecting));
    assert_eq!(tracker.running.count("red"), 2);

    drop(supervisor);
    let Ok(SandboxState::Paused(pause)) = tracker.settled(&sandbox).await else { panic!("it is not paused") };
    assert!(
        !pause.timer.is_forced && sandbox.not_running().message.contains(&pause.rollback.unwrap().paused_at)
    );
    assert_eq!(counts(&tracker), [1, 1]);
}

#[tokio::test]
async fn only_the_latest_expiry_of_a_sandbox_counts() {
    let (tracker, _home) = tracker();
    let sandbox = add_paused(&tracker, "one");
    let now = time::now();
    let timer = PauseTimer::kept(now).next_retry(now);
    for timer in [timer, timer.next_retry(now)] {
        tracker.set_timer(&sandbox, &sandbox.pause().unwrap(), timer).unwrap();
    }
    let expired = [10, 20, 30].map(|minutes| tracker.registry.expired(now + minutes * 60_000).len());
    assert_eq!(expired, [0, 1, 1]);
}
