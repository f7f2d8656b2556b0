//! Starts what a template is to have running, and waits until that is ready.

use std::time::{Duration, Instant};

use thawbox_api::{Command, Error};
use thawbox_client::Client;
use thawbox_rootfs::{ImageConfig, StartCommand};
use thawbox_state::SnapshotMeta;
use tokio::time::{sleep, timeout};

use crate::log::Lines;
use crate::machine::check_exit;
use crate::run::{blocked_rules, follow};
use crate::{Failure, Line, Log, Place};

const READY_TIMEOUT: Duration = Duration::from_secs(600);
const READY_INTERVAL: Duration = Duration::from_millis(500);
/// How long a start command gets if there is no ready command.
const BLIND_WAIT: Duration = Duration::from_secs(20);

/// Runs the start command of `settings`, if there is one, in a sandbox. It goes on running afterwards.
pub async fn run(sandbox: &Client, settings: &ImageConfig, log: Log<'_>) -> Result<(), Failure> {
    let Some(start) = &settings.start else { return Ok(()) };
    let began = Instant::now();
    let command = |argv: &[String]| command_of(argv, settings, start);
    let mut output = Lines::new([].into_iter());
    let mut check_output = Lines::new([].into_iter());
    let serve = async {
        if !start.argv.is_empty() {
            let process = sandbox.exec(&command(&start.argv)).await?;
            let show = |line: &str| log(Place::Finalize, Line::Output(line));
            check_exit("the start command", follow(process, &mut output, &show).await?)?;
        }
        // One that succeeds may have left a daemon behind.
        std::future::pending().await
    };
    let wait = async {
        if start.ready.is_empty() {
            log(
                Place::Finalize,
                Line::Note(&format!("there is no ready command, so it gets {} s", BLIND_WAIT.as_secs())),
            );
            sleep(BLIND_WAIT).await;
            return Ok(());
        }
        loop {
            let process = sandbox.exec(&command(&start.ready)).await?;
            if follow(process, &mut check_output, &|_| {}).await?.code == 0 {
                return Ok(());
            }
            sleep(READY_INTERVAL).await;
        }
    };
    let outcome = tokio::select! {
        biased;
        failed = serve => failed,
        ready = timeout(READY_TIMEOUT, wait) => ready.unwrap_or_else(|_| {
            Err(Error::Guest(format!("the ready command did not succeed within {} s", READY_TIMEOUT.as_secs())))
        }),
    };
    let Err(cause) = outcome else { return Ok(()) };
    if began.elapsed() >= READY_TIMEOUT {
        output.tail = check_output.tail;
        for line in &output.tail {
            log(Place::Finalize, Line::Output(line));
        }
    }
    Err(Failure {
        place: Place::Finalize,
        cause: cause.into(),
        output: output.tail.into(),
        blocked: blocked_rules(sandbox, began).await,
    })
}

/// Fails if the sandbox lacks the user or the folder of `settings`, or if a variable cannot be set.
pub async fn check(sandbox: &Client, settings: &ImageConfig) -> Result<(), Error> {
    let ImageConfig { user, workdir, env, .. } = settings.clone();
    if user.is_none() && workdir.is_none() && env.is_empty() {
        return Ok(());
    }
    // The agent looks for the program last, so the guest needs none.
    let nothing = command_of(
        &["/.no-such-program".into()],
        settings,
        &StartCommand { user, workdir, ..StartCommand::default() },
    );
    match sandbox.exec(&nothing).await {
        Ok(_) | Err(Error::ProgramNotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Makes a snapshot a template with these settings. What it has running then extends no sandbox's lease.
pub fn apply(meta: &mut SnapshotMeta, settings: ImageConfig) {
    meta.settings = settings;
    meta.commands.clear();
}

fn command_of(
    argv: &[String],
    settings: &ImageConfig,
    StartCommand { user, workdir, .. }: &StartCommand,
) -> Command {
    let mut command = Command::new(argv);
    for (name, value) in settings.env.iter().filter_map(|setting| setting.split_once('=')) {
        command = command.env(name, value);
    }
    if let Some(user) = user {
        command = command.user(user);
    }
    match workdir {
        Some(folder) => command.dir(folder),
        None => command,
    }
}
