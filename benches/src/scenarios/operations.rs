//! What is done to a sandbox that is already running.

use std::fs;
use std::path::Path;
use std::time::Instant;

use thawbox_sandbox::Sandbox;
use thawbox_store::IoContext;

use super::{Bench, counts_of, run_in, time_command, time_save};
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
        let progress = &*self.launcher.progress;
        let mut rows = Vec::new();
        if self.wants(Scenario::Exec) {
            rows.extend(self.execs().await?);
        }
        if self.wants(Scenario::Stream) {
            rows.extend(self.streams().await?);
        }
        if self.wants(Scenario::Save) {
            let dirty = owned(DIRTY);
            let row = |subject| (Scenario::Save, subject, "32 MiB dirtied");
            let mut rounds = Rounds::default();
            rounds.add(row(Subject::Thawbox), Unit::Milliseconds, || self.save(&dirty));
            if let Some(snapshot) = &self.peer_snapshots.base {
                rounds.add(row(Subject::Firecracker), Unit::Milliseconds, || snapshot.time_diff(&dirty));
            }
            rows.extend(rounds.run(self.plan.runs, progress).await?);
        }
        if self.wants(Scenario::Teardown) {
            let row = |subject| (Scenario::Teardown, subject, "idle");
            let mut rounds = Rounds::default();
            rounds.add(row(Subject::Thawbox), Unit::Milliseconds, || self.teardown());
            if let Some(snapshot) = &self.peer_snapshots.base {
                rounds.add(row(Subject::Firecracker), Unit::Milliseconds, || snapshot.time_teardown());
            }
            rows.extend(rounds.run(self.plan.runs, progress).await?);
        }
        Ok(rows)
    }

    async fn execs(&self) -> Result<Vec<Row>, Error> {
        let argv = self.plan.commands().remove(0);
        let sandbox = self.used_sandbox().await?;
        let mut rounds = Rounds::default();
        let row = (Scenario::Exec, Subject::Thawbox, &*argv.join(" "));
        rounds.add(row, Unit::Milliseconds, || time_command(&sandbox, &argv));
        let rows = rounds.run(self.plan.runs, &*self.launcher.progress).await?;
        sandbox.remove().await?;
        Ok(rows)
    }

    async fn streams(&self) -> Result<Vec<Row>, Error> {
        let original = &self.folder.path().join("streamed");
        let copy = &self.folder.path().join("copy");
        fs::write(original, vec![b'x'; STREAMED_MIB << 20]).io_context("write", original)?;
        let sandbox = &self.used_sandbox().await?;
        let mut guests = Vec::new();
        if let Some(snapshot) = &self.peer_snapshots.base {
            // The reserved huge pages are enough for one guest, and only one has them.
            for &pages in &self.peer_pages {
                guests.push((pages.subject(), snapshot.start(pages).await?));
            }
        }

        // The first round takes them in this order, so each guest has the file before it is asked for it.
        let mut rounds = Rounds::default();
        let unit = Unit::MebibytesPerSecond;
        rounds.add((Scenario::Stream, Subject::Thawbox, "in"), unit, move || {
            counted_rate(sandbox, sandbox.upload(original, Path::new(GUEST_FILE), None))
        });
        for (subject, guest) in &guests {
            rounds.add((Scenario::Stream, *subject, "in"), unit, || rate(guest.upload(original, GUEST_FILE)));
        }
        rounds.add((Scenario::Stream, Subject::Thawbox, "out"), unit, move || {
            counted_rate(sandbox, sandbox.download(Path::new(GUEST_FILE), copy, None))
        });
        for (subject, guest) in &guests {
            rounds.add((Scenario::Stream, *subject, "out"), unit, || rate(guest.download(GUEST_FILE, copy)));
        }
        let rows = rounds.run(self.plan.runs, &*self.launcher.progress).await?;
        for (_, guest) in guests {
            guest.end().await?;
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
        let sample = time_save(&self.host, &sandbox, SNAPSHOT).await?;
        sandbox.remove().await?;
        self.host.remove_snapshot(SNAPSHOT).await?;
        Ok(sample)
    }

    async fn teardown(&self) -> Result<[Sample; 1], Error> {
        let sandbox = self.used_sandbox().await?;
        let began = Instant::now();
        sandbox.remove().await?;
        Ok([Sample::time(began.elapsed(), &[])])
    }
}

async fn rate<T>(transfer: impl Future<Output = Result<T, Error>>) -> Result<[Sample; 1], Error> {
    let began = Instant::now();
    transfer.await?;
    Ok([Sample { value: STREAMED_MIB as f64 / began.elapsed().as_secs_f64(), ..Sample::default() }])
}

async fn counted_rate<T>(
    sandbox: &Sandbox,
    transfer: impl Future<Output = Result<T, thawbox_sandbox::Error>>,
) -> Result<[Sample; 1], Error> {
    let before = counts_of(sandbox).await?;
    let [sample] = rate(async { Ok(transfer.await?) }).await?;
    Ok([sample.with(counts_of(sandbox).await? - before)])
}
