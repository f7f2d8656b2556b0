//! From a request for a sandbox to its first output, through a server that keeps a pool.

use std::time::Instant;

use thawbox_sandbox::Host;
use thawbox_vmm_client::spawn_blocking;

use super::scratch_host;
use crate::report::{Sample, Subject, Unit};
use crate::rounds::Rounds;
use crate::server::{Client, Server};
use crate::{Error, Plan, Row, Scenario};

/// The server runs on this machine even under emulation, as it does for users.
pub async fn measure(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let (folder, _) = scratch_host(host, &plan.config).await?;
    let (_server, client) = Server::start(folder.path(), &plan.config, "--pool=1").await?;

    let direct = plan.commands().swap_remove(0);
    let quoted: Vec<_> = direct.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
    let in_shell = vec!["/bin/bash".into(), "-l".into(), "-c".into(), quoted.join(" ")];
    let cases = [(format!("bash -l -c: {}", direct.join(" ")), in_shell), (direct.join(" "), direct)];
    let mut rounds = Rounds::default();
    for (case, argv) in cases {
        let client = client.clone();
        rounds.add((Scenario::Pool, Subject::Thawbox, &case), Unit::Milliseconds, move || {
            let client = client.clone();
            let argv = argv.clone();
            spawn_blocking(move || time_start(&client, &argv))
        });
    }
    rounds.run(plan.runs, &*host.as_ref().progress).await
}

fn time_start(client: &Client, argv: &[String]) -> Result<[Sample; 1], Error> {
    client.wait_for_pool()?;
    let began = Instant::now();
    let sandbox = client.create()?;
    let created = began.elapsed();
    let total = client.run(&sandbox, argv)? - began;
    client.remove(&sandbox)?;
    Ok([Sample::time(total, &[("create", created), ("command", total - created)])])
}
