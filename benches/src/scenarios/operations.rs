//! What is done to a sandbox that is already running.

use std::fs;
use std::path::Path;
use std::time::Instant;

use thawbox_sandbox::Sandbox;
use thawbox_store::IoContext;

use super::{Bench, run_in};
use crate::plan::{ECHO, owned};
use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::{Error, Row, Scenario};

const DIRTY: &[&str] = &["dd", "if=/dev/urandom", "of=/dev/shm/dirty", "bs=1M", "count=32", "status=none"];
const STREAMED_MIB: usize = 32;
const GUEST_FILE: &str = "/tmp/streamed";
const SNAPSHOT: &str = "bench";

impl Bench<'_> {
    pub(super) async fn operations(&self) -> Result<Vec<Row>, Error> {
        let argv = self.plan.commands().remove(0);
        let dirty = owned(DIRTY);
        let ours = |scenario, case| (scenario, Subject::Thawbox, case);
        let theirs = |scenario, case| (scenario, Subject::Firecracker, case);
        let sandbox = self.used_sandbox().await?;
        let case = argv.join(" ");
        let original = self.folder.path().join("original");
        let copy = self.folder.path().join("copy");
        let mut in_one_sandbox = Rounds::default();
        let mut saves = Rounds::default();
        let mut forks = Rounds::default();
        let mut teardowns = Rounds::default();

        if self.wants(Scenario::Exec) {
            in_one_sandbox.add(ours(Scenario::Exec, case.as_str()), Unit::Milliseconds, || async {
                let began = Instant::now();
                Ok([Sample::time(run_in(&sandbox, &argv).await? - began, &[])])
            });
        }
        if self.wants(Scenario::Stream) {
            fs::write(&original, vec![b'x'; STREAMED_MIB << 20]).io_context("write", &original)?;
            let upload = || sandbox.upload(&original, Path::new(GUEST_FILE), None);
            upload().await?;
            in_one_sandbox.add(
                ours(Scenario::Stream, "in"),
                Unit::MebibytesPerSecond,
                move || rate(upload()),
            );
            let download = || rate(sandbox.download(Path::new(GUEST_FILE), &copy, None));
            in_one_sandbox.add(ours(Scenario::Stream, "out"), Unit::MebibytesPerSecond, download);
        }
        if self.wants(Scenario::Save) {
            saves.add(ours(Scenario::Save, "32 MiB dirtied"), Unit::Milliseconds, || self.save(&dirty));
        }
        if self.wants(Scenario::Fork) {
            forks.add(ours(Scenario::Fork, "idle"), Unit::Milliseconds, || self.fork());
        }
        if self.wants(Scenario::Teardown) {
            teardowns.add(ours(Scenario::Teardown, "idle"), Unit::Milliseconds, || async {
                let sandbox = self.used_sandbox().await?;
                let began = Instant::now();
                sandbox.remove().await?;
                Ok([Sample::time(began.elapsed(), &[])])
            });
        }
        if let Some(peer) = self.peer.as_ref().filter(|_| self.wants(Scenario::Save)) {
            saves
                .add(theirs(Scenario::Save, "32 MiB dirtied"), Unit::Milliseconds, || peer.time_diff(&dirty));
        }
        if let Some(peer) = self.peer.as_ref().filter(|_| self.wants(Scenario::Teardown)) {
            teardowns.add(theirs(Scenario::Teardown, "idle"), Unit::Milliseconds, || peer.time_teardown());
        }

        let mut rows = Vec::new();
        for rounds in [in_one_sandbox, saves, forks, teardowns] {
            rows.extend(rounds.run(self.plan.runs, &*self.launcher.progress).await?);
        }
        sandbox.remove().await?;
        Ok(rows)
    }

    async fn used_sandbox(&self) -> Result<Sandbox, Error> {
        let sandbox = self.host.start(&self.config).await?;
        run_in(&sandbox, &owned(ECHO)).await?;
        Ok(sandbox)
    }

    async fn save(&self, dirty: &[String]) -> Result<[Sample; 1], Error> {
        let sandbox = self.host.start(&self.config).await?;
        run_in(&sandbox, dirty).await?;
        let began = Instant::now();
        self.host.save(&sandbox, SNAPSHOT, false).await?;
        let sample = Sample::time(began.elapsed(), &[]);
        sandbox.remove().await?;
        self.host.remove_snapshot(SNAPSHOT).await?;
        Ok([sample])
    }

    async fn fork(&self) -> Result<[Sample; 1], Error> {
        let sandbox = self.used_sandbox().await?;
        let began = Instant::now();
        let forks = self.host.fork(&sandbox, 1, false).await?;
        let sample = Sample::time(began.elapsed(), &[]);
        for sandbox in forks.into_iter().chain([sandbox]) {
            sandbox.remove().await?;
        }
        Ok([sample])
    }
}

async fn rate<T>(
    transfer: impl Future<Output = Result<T, thawbox_sandbox::Error>>,
) -> Result<[Sample; 1], Error> {
    let began = Instant::now();
    transfer.await?;
    Ok([Sample { value: STREAMED_MIB as f64 / began.elapsed().as_secs_f64(), ..Sample::default() }])
}
