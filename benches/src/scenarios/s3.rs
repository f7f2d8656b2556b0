//! Rates and request counts on an S3 mount. Each sample has a mount of its own, so that nothing is cached.

use std::cell::Cell;
use std::path::Path;

use thawbox_api::id::random_hex;
use thawbox_sandbox::{Command, Config, Host, S3Mount};

use crate::rclone::Rclone;
use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::{Error, Plan, Row, Scenario};

const WORKLOAD: &str = include_str!("s3.py");
const TARGET: &str = "/bench";
/// With whether each makes files. The others use those of the folder `kept`.
const CASES: [(&str, Unit, bool); 5] = [
    ("sequential write", Unit::MebibytesPerSecond, true),
    ("sequential read", Unit::MebibytesPerSecond, false),
    ("small files created", Unit::FilesPerSecond, true),
    ("small files read", Unit::FilesPerSecond, false),
    ("files listed and inspected", Unit::FilesPerSecond, false),
];

/// The supervisor runs on this machine even under emulation, since the emulated host has no network.
pub async fn measure(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let prefix = format!("thawbox-bench/{}", random_hex(8)?);
    let mut config = plan.config.clone();
    config.s3.user = None;
    config.s3.org = None;
    config.s3.quota = None;
    config.s3.mounts = vec![S3Mount::new(&prefix, TARGET)];
    let rows = compare(host, plan, &config, &prefix).await;
    let tidied = run(host, &config, &["sh", "-c", &format!("rm -rf {TARGET}/*")]).await;
    rows.and_then(|rows| tidied.map(|_| rows))
}

async fn compare(host: &Host, plan: &Plan, config: &Config, prefix: &str) -> Result<Vec<Row>, Error> {
    let ours = &async |case: &str, folder: &str| {
        let (printed, requests) =
            run(host, config, &["python3", "-c", WORKLOAD, case, &format!("{TARGET}/{folder}")]).await?;
        sample(&printed, requests)
    };
    let theirs = &async |program: &Path, case: &str, folder: &str| {
        let mount = Rclone::mount(program, &config.s3, prefix).await?;
        let mut python = tokio::process::Command::new("python3");
        let output = python.args(["-c", WORKLOAD, case]).arg(mount.path().join(folder)).output().await;
        let requests = mount.end().await?;
        sample(&output.map_err(Error::system("run python3"))?.stdout, requests)
    };
    let made = Cell::new(0);
    let folder =
        &|makes_files| if makes_files { made.replace(made.get() + 1).to_string() } else { "kept".into() };
    let mut rounds = Rounds::default();
    for (case, unit, makes_files) in CASES {
        if makes_files {
            ours(case, "kept").await?;
        }
        let take = move || async move { ours(case, &folder(makes_files)).await };
        rounds.add((Scenario::S3, Subject::Thawbox, case), unit, take);
        if let Some(program) = &plan.rclone {
            let take = move || async move { theirs(program, case, &folder(makes_files)).await };
            rounds.add((Scenario::S3, Subject::Rclone, case), unit, take);
        }
    }
    rounds.run(plan.runs, &*host.as_ref().progress).await
}

/// Runs a command in a new sandbox, and returns its stdout and the number of requests that it has cost.
async fn run(host: &Host, config: &Config, argv: &[&str]) -> Result<(Vec<u8>, u64), Error> {
    let (sandbox, process) = host.run(config, &Command::new(argv)).await?;
    let output = process.output().await?;
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    match output.exit.code {
        0 => Ok((
            output.stdout,
            sandbox.as_ref().supervisor().map_or(0, |supervisor| supervisor.s3_requests()),
        )),
        code => Err(Error::Command(argv[0].into(), code)),
    }
}

fn sample(printed: &[u8], requests: u64) -> Result<[Sample; 1], Error> {
    let value =
        String::from_utf8_lossy(printed).trim().parse().or(Err(Error::Command("python3".into(), 1)))?;
    Ok([Sample { value, parts: [("requests".into(), requests as f64)].into(), counters: None }])
}
