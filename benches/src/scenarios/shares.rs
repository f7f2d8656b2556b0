//! Rates on a shared folder. One process in each guest takes all the samples, and times them itself.

use std::fs;
use std::path::PathBuf;

use thawbox_sandbox::{Command, Event, Process, Stdin, Stream, Volume};
use thawbox_store::IoContext;
use tokio::sync::Mutex;

use super::Bench;
use crate::qemu::{Guest, TARGET};
use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::{Error, Row, Scenario};

const WORKLOAD: &str = include_str!("shares.py");
const WORKLOAD_NAME: &str = "workload";
const CASES: [(&str, Unit); 4] = [
    ("sequential write", Unit::MebibytesPerSecond),
    ("sequential read", Unit::MebibytesPerSecond),
    ("small files created", Unit::FilesPerSecond),
    ("small files read", Unit::FilesPerSecond),
];

/// The workload, running in a guest.
enum Worker {
    Thawbox(Box<Process>, Stdin),
    Qemu(Box<Guest>),
}

impl Bench<'_> {
    pub(super) async fn shares(&self) -> Result<Vec<Row>, Error> {
        let workload = format!("{TARGET}/{WORKLOAD_NAME}");
        let small_files = self.plan.small_files.to_string();
        let mut config = self.config.clone();
        config.volumes = vec![Volume::new(self.shared_folder("thawbox-share")?, TARGET)];
        // The scratch folder is in thawbox's cache.
        config.allow_sensitive = Some(true);
        let sandbox = self.host.start(&config).await?;
        let mut process =
            sandbox.exec(&Command::new(["python3", &workload, &small_files]).user("root").stdin()).await?;
        let stdin = process.take_stdin().expect("it was asked for");
        let mut workers = vec![(Subject::Thawbox, Worker::Thawbox(process.into(), stdin).ready().await?)];

        if let Some(programs) = &self.plan.qemu {
            (self.launcher.progress)("booting QEMU");
            let boot_spec = crate::boot_spec(&self.host, &config).await?;
            let source = self.shared_folder("qemu-share")?;
            let script = format!("exec python3 {workload} {small_files}");
            let guest = Guest::boot(programs, &boot_spec, &source, &script, self.folder.path())?;
            workers.push((Subject::Qemu, Worker::Qemu(guest.into()).ready().await?));
        }

        let mut rounds = Rounds::default();
        for (case, unit) in CASES {
            for (subject, worker) in &workers {
                let take = move || async move { worker.lock().await.measure(case).await };
                rounds.add((Scenario::Shares, *subject, case), unit, take);
            }
        }
        let rows = rounds.run(self.plan.runs, &*self.launcher.progress).await?;
        for (_, worker) in workers {
            if let Worker::Qemu(guest) = worker.into_inner() {
                guest.end().await?;
            }
        }
        sandbox.remove().await?;
        Ok(rows)
    }

    fn shared_folder(&self, name: &str) -> Result<PathBuf, Error> {
        let folder = self.folder.path().join(name);
        fs::create_dir(&folder).io_context("create", &folder)?;
        fs::write(folder.join(WORKLOAD_NAME), WORKLOAD).io_context("write in", &folder)?;
        Ok(folder)
    }
}

impl Worker {
    /// Waits until it has made the files that it reads.
    async fn ready(mut self) -> Result<Mutex<Self>, Error> {
        self.answer().await?;
        Ok(Mutex::new(self))
    }

    async fn measure(&mut self, case: &str) -> Result<[Sample; 1], Error> {
        let line = format!("{case}\n");
        match self {
            Self::Thawbox(_, stdin) => {
                stdin.write(line.as_bytes()).await.map_err(Error::system("write to the workload"))?;
            }
            Self::Qemu(guest) => guest.send(&line).await?,
        }
        Ok([Sample { value: self.answer().await?, ..Sample::default() }])
    }

    async fn answer(&mut self) -> Result<f64, Error> {
        let process = match self {
            Self::Thawbox(process, _) => process,
            Self::Qemu(guest) => return guest.receive(rate).await,
        };
        let mut line = String::new();
        loop {
            match process.next().await? {
                Event::Output(Stream::Stdout, bytes) => line += &String::from_utf8_lossy(&bytes),
                Event::Output(Stream::Stderr, bytes) => eprint!("{}", String::from_utf8_lossy(&bytes)),
                Event::Exited(exit) => return Err(Error::Command("python3".into(), exit.code)),
                _ => {}
            }
            if let Some(rate) = line.strip_suffix('\n').and_then(rate) {
                return Ok(rate);
            }
        }
    }
}

fn rate(line: &str) -> Option<f64> {
    line.strip_prefix("rate ")?.parse().ok()
}
