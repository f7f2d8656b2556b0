//! The lifecycle on seeded random orders of operations, failures and crashes, with a real folder and no VM.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use thawbox_api::config::OnExpiry;
use thawbox_api::{Cause, EndReason, Error};
use thawbox_protocol::lock;
use thawbox_state::{LockedSandboxDir, SandboxMeta, SnapshotMeta, SnapshotRecord, Status};
use thawbox_vmm_client::SaveKind;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Guest, Lifecycle, PauseRequest, Phase};
use crate::Node;

const ID: &str = "0123456789ab";
const SEEDS: u64 = 400;
const LONGEST_STEP_MS: u64 = 100;

/// Each step takes a random time, may fail, and checks that it is allowed in the VM's state.
struct FakeGuest(Mutex<Vm>);

struct Vm {
    rng: Rng,
    /// One step in this many fails.
    failure_odds: u32,
    has_unsent: bool,
    is_frozen: bool,
    is_saving: bool,
    /// From a save for a pause, or a halt, until a resume.
    is_stopped: bool,
    /// The number of the latest save, which its record has as its size.
    saves: u64,
    stops: Vec<EndReason>,
}

impl FakeGuest {
    async fn capture(&self, pause: Option<PauseRequest>) -> Result<SnapshotRecord, Error> {
        assert!(!std::mem::replace(&mut lock(&self.0).is_saving, true), "two saves at once");
        let saved = self.step(|vm| {
            assert!(!vm.is_stopped, "a stopped VM was saved");
            vm.is_stopped = pause.is_some();
            vm.saves += 1;
        });
        let saved = saved.await;
        let vm = &mut *lock(&self.0);
        vm.is_saving = false;
        let mut record = SnapshotRecord::decode(include_bytes!("../../state/fixtures/record-1"), &"it")?;
        record.meta.size = vm.saves;
        record.meta.has_unsent = pause.map(|pause| pause.unsent.is_some());
        saved.map(|()| record)
    }

    async fn step(&self, effect: impl FnOnce(&mut Vm)) -> Result<(), Error> {
        let delay = lock(&self.0).rng.u64(..LONGEST_STEP_MS);
        sleep(Duration::from_millis(delay)).await;
        let vm = &mut *lock(&self.0);
        if !vm.stops.is_empty() || vm.rng.u32(..vm.failure_odds) == 0 {
            return Err(Error::Guest("the step has failed".into()));
        }
        effect(vm);
        Ok(())
    }
}

impl Guest for FakeGuest {
    async fn prepare_save(&self) -> Result<(), Error> {
        self.step(|_| {}).await
    }

    async fn freeze(&self) -> Result<(), Error> {
        self.step(|vm| vm.is_frozen = true).await
    }

    async fn thaw(&self) -> Result<(), Error> {
        lock(&self.0).is_frozen = false;
        self.step(|vm| assert!(!vm.is_stopped, "a stopped VM was asked to thaw")).await
    }

    fn is_hung(&self) -> bool {
        lock(&self.0).rng.bool()
    }

    fn may_have_unsent(&self) -> bool {
        lock(&self.0).has_unsent
    }

    async fn flush(&self) -> Result<(), String> {
        self.step(|vm| vm.has_unsent = false).await.map_err(|_| "a.txt".into())
    }

    async fn report_lost_writes(&self) {}

    async fn save(&self, _: SaveKind, captured: oneshot::Sender<()>) -> Result<SnapshotRecord, Error> {
        let record = self.capture(None).await?;
        assert!(lock(&self.0).is_frozen, "the commands were thawed before the VM was captured");
        drop(captured);
        self.step(|_| {}).await.map(|()| record)
    }

    async fn save_for_pause(&self, pause: PauseRequest) -> Result<SnapshotRecord, Error> {
        self.capture(Some(pause)).await
    }

    async fn resume(&self) {
        lock(&self.0).is_stopped = false;
    }

    async fn halt(&self) {
        assert!(!lock(&self.0).is_saving, "a VM was halted during a save");
        let _ = self.step(|vm| vm.is_stopped = true).await;
    }

    fn stop(&self, reason: &EndReason) {
        lock(&self.0).stops.push(reason.clone());
    }

    fn update_last_pause(&self, _: &mut SnapshotMeta) {}

    fn alert(&self, _: &Error) {}
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Save,
    Pause,
    Remove,
    Discard,
    Expire(OnExpiry),
    Terminate(OnExpiry),
    MonitorDies,
}

const EVENTS: [Event; 12] = [
    Event::Save,
    Event::Save,
    Event::Pause,
    Event::Pause,
    Event::Pause,
    Event::Remove,
    Event::Discard,
    Event::Expire(OnExpiry::Pause),
    Event::Expire(OnExpiry::Remove),
    Event::Terminate(OnExpiry::Pause),
    Event::Terminate(OnExpiry::Remove),
    Event::MonitorDies,
];

async fn perform(lifecycle: &Lifecycle<FakeGuest>, event: Event) -> Result<(), Error> {
    match event {
        Event::Save => lifecycle.save(SaveKind::Snapshot).await.map(drop),
        Event::Pause => lifecycle.pause(Cause::Requested).await,
        Event::Remove => lifecycle.remove(Cause::Requested).await,
        Event::Discard => lifecycle.remove(Cause::Discarded).await,
        Event::Expire(action) => lifecycle.expire(action, &|| true).await,
        Event::Terminate(action) => lifecycle.shut_down(action, Cause::Terminated).await,
        Event::MonitorDies => {
            lifecycle.crash("the monitor has died");
            Ok(())
        }
    }
}

/// Runs one supervisor until it ends or is killed. Returns the number of the pause that must be stored then.
async fn supervise(
    node: &Node,
    dir: LockedSandboxDir,
    last_pause: Option<u64>,
    rng: &mut Rng,
) -> Option<u64> {
    let vm = Vm {
        rng: rng.fork(),
        failure_odds: [3, 10, 1000][rng.usize(..3)],
        has_unsent: rng.bool(),
        is_frozen: false,
        is_saving: false,
        is_stopped: false,
        saves: last_pause.unwrap_or(0),
        stops: Vec::new(),
    };
    let lifecycle = Arc::new(Lifecycle::new(FakeGuest(Mutex::new(vm)), node.clone(), dir));
    let mut tasks = JoinSet::new();
    for _ in 0..rng.usize(1..6) {
        let event = EVENTS[rng.usize(..EVENTS.len())];
        let delay = Duration::from_millis(rng.u64(..4 * LONGEST_STEP_MS));
        let lifecycle = Arc::clone(&lifecycle);
        tasks.spawn(async move {
            sleep(delay).await;
            let outcome = perform(&lifecycle, event).await;
            check_outcome(event, &outcome, lifecycle.end_reason());
        });
    }
    let is_killed = rng.u8(..4) == 0;
    let lifetime = if is_killed {
        Duration::from_millis(rng.u64(..8 * LONGEST_STEP_MS))
    } else {
        Duration::from_secs(3600)
    };
    let all_done = async {
        while let Some(task) = tasks.join_next().await {
            task.unwrap();
        }
    };
    assert!(timeout(lifetime, all_done).await.is_ok() || is_killed, "an operation has not ended");
    tasks.shutdown().await;

    let vm = lock(&lifecycle.guest.0);
    assert_eq!(vm.stops, Vec::from_iter(lifecycle.end_reason()), "it is stopped once, at its end");
    match lifecycle.end_reason() {
        Some(EndReason::Paused(_) | EndReason::Unsent(_)) => {
            let (dir, _) = node.sandboxes().find(ID).unwrap();
            assert_eq!((dir.has_unsent(), dir.rollback()), (vm.has_unsent, None));
            Some(vm.saves)
        }
        Some(EndReason::Removed(cause)) => {
            assert!(!vm.has_unsent || cause == Cause::Discarded, "unsent writes were lost");
            None
        }
        Some(reason) => {
            assert_eq!(matches!(reason, EndReason::RolledBack(_)), last_pause.is_some());
            last_pause
        }
        None => {
            let is_as_before = *lifecycle.phase.borrow() == Phase::Running && !vm.is_frozen && !vm.is_stopped;
            assert!(is_as_before || is_killed, "operations that failed have left it stopped");
            last_pause
        }
    }
}

/// What a caller is told must be true when it is told.
fn check_outcome(event: Event, outcome: &Result<(), Error>, end: Option<EndReason>) {
    let is_paused = end.as_ref().is_some_and(EndReason::is_paused);
    let is_true = match (event, outcome) {
        (Event::Remove | Event::Discard | Event::Expire(OnExpiry::Remove), Ok(())) => {
            end.is_some() && !is_paused
        }
        (Event::Pause | Event::Expire(_), Ok(())) => matches!(end, Some(EndReason::Paused(_))),
        (Event::Terminate(_) | Event::MonitorDies, _) => end.is_some(),
        (_, Err(Error::Paused(_))) => matches!(end, Some(EndReason::Paused(_))),
        (_, Err(Error::RolledBack(..))) => matches!(end, Some(EndReason::RolledBack(_))),
        (_, Err(Error::Stopped(..))) => end.is_some() && !is_paused,
        (_, Err(Error::Unsent(unsent))) => is_paused == unsent.pause_error.is_none(),
        (Event::Discard, Err(_)) => false,
        (Event::Save, Ok(())) | (_, Err(_)) => true,
    };
    assert!(is_true, "{event:?} gave {outcome:?}, and the end is {end:?}");
}

#[tokio::test(start_paused = true)]
async fn no_order_of_events_and_crashes_loses_a_pause_or_misleads_a_caller() {
    let mut rollbacks = 0;
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        // In memory, where a sync costs nothing.
        let home = tempfile::tempdir_in("/dev/shm").unwrap();
        let node = Node::with_programs_in(home.path()).unwrap().with_home(home.path()).unwrap();
        let mut dir = node.sandboxes().create(ID, &SandboxMeta::default(), None).unwrap();
        let mut last_pause = None;
        loop {
            let expected = supervise(&node, dir, last_pause, &mut rng).await;
            let Some((found, status)) = node.sandboxes().get(ID).unwrap() else {
                assert_eq!(expected, None, "a pause was lost");
                break;
            };
            assert_eq!(
                (status, found.paused_record().unwrap().map(|record| record.meta.size)),
                (Status::Paused, expected)
            );
            assert_eq!(found.rollback().is_some(), expected == last_pause, "a rollback is never silent");
            rollbacks += u32::from(expected == last_pause);
            last_pause = expected;
            dir = node.sandboxes().lock_paused(ID).unwrap();
            dir.set_resumed().unwrap();
        }
    }
    assert!(rollbacks > 20, "only {rollbacks} runs have reached a rollback");
}
