//! Takes over the sandboxes that an earlier server has left, running or paused.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use thawbox_api::config::network::keeping_rules_of;
use thawbox_api::config::{Config, Limits, OnExpiry};
use thawbox_api::exec_limits::check_variable;
use thawbox_api::{Cause, SandboxSpec};
use thawbox_client::Client;
use thawbox_state::{SandboxDir, ServerNetwork, Status};
use tracing::{error, info, warn};

use super::managed::{ManagedSandbox, Permits};
use super::manager::SandboxManager;
use super::pause::PauseInfo;
use super::record::{FORMAT, ServerRecord};
use super::review::Heartbeat;
use super::tokens;
use crate::error::Error;
use crate::tenants::NetworkRules;
use crate::time::{self, UnixMillis};

/// When it returns, every sandbox is registered and counted. Each supervisor is then reached by a task of its own.
pub fn adopt_all(manager: &Arc<SandboxManager>) -> Result<(), Error> {
    let tracker = &manager.tracker;
    let heartbeat = Heartbeat::new(&tracker.node.home);
    let last_ran = heartbeat.last().map_err(|cause| Error::System("read when a server last ran", cause))?;
    for (dir, status) in tracker.node.sandboxes().list()? {
        adopt(manager, dir, status, last_ran);
    }
    if let Err(error) = heartbeat.beat() {
        warn!(%error, "no_heartbeat");
    }
    Ok(())
}

/// Registers and counts the sandbox in `dir`, unless it is not a server's. Its clock has stood still since a server
/// `last_ran`, if a shutdown has paused it.
pub fn adopt(
    manager: &Arc<SandboxManager>,
    dir: SandboxDir,
    status: Status,
    last_ran: UnixMillis,
) -> Option<Arc<ManagedSandbox>> {
    let SandboxManager { tracker, tenants, .. } = &**manager;
    let record = read_record(&dir)?;
    let spec = tenants.spec(&record.tenant, &record.request);
    let spec = spec.inspect_err(|error| warn!(sandbox = dir.id, %error, "no_longer_allowed")).ok();
    let pauses = tenants.pauses_on_expiry(&record.tenant, &record.request);
    let sandbox = ManagedSandbox::new(dir, record, pauses, Permits::default());
    sandbox.log_failure(ServerNetwork::store(&sandbox.dir, config_of(spec.as_ref())));
    tokens::review(tenants, &sandbox);
    if status == Status::Supervised {
        tracker.set_connecting(&sandbox);
        tokio::spawn(adopt_running(manager.clone(), sandbox.clone(), spec));
        return Some(sandbox);
    }
    tracker.set_from_folder(&sandbox);
    if let Some(pause) = sandbox.pause().filter(|pause| pause.timer.is_forced) {
        let timer = pause.timer.without_downtime(last_ran, time::now());
        sandbox.log_failure(tracker.set_timer(&sandbox, &pause, timer));
    }
    Some(sandbox)
}

/// `None` for a sandbox that is left to the command line.
fn read_record(dir: &SandboxDir) -> Option<ServerRecord> {
    let record = serde_json::from_slice::<ServerRecord>(&dir.server_record()?);
    let record = record.map_err(|error| error.to_string()).and_then(|record| match record.format {
        FORMAT => Ok(record),
        other => Err(format!("its record has the format {other}")),
    });
    let report = |problem: &String| {
        error!(sandbox = dir.id, error = format!("it is left to the command line: {problem}"), "unreadable");
    };
    let mut record = record.inspect_err(report).ok()?;
    // The first release took such variables. No command could run with one, and now it would keep the sandbox paused.
    record.request.env.retain(|name, value| {
        let checked = check_variable(name.as_bytes(), value.as_bytes());
        checked.inspect_err(|error| warn!(sandbox = dir.id, %error, "variable_dropped")).is_ok()
    });
    Some(record)
}

/// Settings that have no place for a sandbox any more give it no network.
fn config_of(spec: Option<&SandboxSpec>) -> Config {
    spec.map(|spec| spec.config().clone()).unwrap_or_default()
}

/// `spec` is what this server's settings give the sandbox. No request reaches it until it has their network.
async fn adopt_running(
    manager: Arc<SandboxManager>,
    sandbox: Arc<ManagedSandbox>,
    spec: Option<SandboxSpec>,
) {
    let tracker = &manager.tracker;
    let Some(client) = tracker.reach(&sandbox).await else { return };
    let running =
        client.config().await.inspect_err(|error| warn!(sandbox = sandbox.id, %error, "not_adopted"));
    let is_up_to_date = |running: Config| {
        has_network_of(&running, config_of(spec.as_ref()))
            && keeps_limits(&running)
            && (running.on_expiry == Some(OnExpiry::Pause)) == sandbox.pauses_on_expiry
    };
    if running.is_ok_and(is_up_to_date) {
        tracker.set_running(&sandbox, client);
        return info!(sandbox = sandbox.id, tenant = sandbox.tenant, "adopted");
    }
    info!(sandbox = sandbox.id, tenant = sandbox.tenant, "reconfiguring");
    if let Err(error) = cut_off_and_pause(&client).await {
        sandbox.log_failure(Err(error));
        let _lock = sandbox.op_lock.lock().await;
        tracker.set_running(&sandbox, client).is_cut_off.store(true, Ordering::SeqCst);
        return;
    }
    let Some(spec) = spec else { return tracker.set_from_folder(&sandbox) };
    let pause = PauseInfo::read(&sandbox.dir, None);
    sandbox.log_failure(manager.launcher.finish_resume(&sandbox, &pause, spec, None).await.map(drop));
}

/// The network goes first, since a pause can take long or fail.
async fn cut_off_and_pause(client: &Client) -> Result<(), thawbox_api::Error> {
    let nothing = NetworkRules { internet: Some(false), ..NetworkRules::default() };
    // It applies at once, and then waits for a guest that may be hung.
    let (cut_off, paused) =
        tokio::join!(client.set_narrow(nothing.narrow()), client.pause(Cause::ServerShutdown));
    paused.inspect_err(|_| {
        if let Err(error) = cut_off {
            error!(sandbox = client.id(), %error, "failure");
        }
    })
}

/// Whether a resume with these `settings` would leave the network and the secrets of a `running` sandbox as they are.
/// Ports that the operator has forwarded to it do not count.
fn has_network_of(running: &Config, mut settings: Config) -> bool {
    settings.network.ports.clone_from(&running.network.ports);
    let is_same = |config: &Config| config.network == running.network && config.secrets == running.secrets;
    is_same(&settings) || is_same(&keeping_rules_of(settings, running))
}

/// When systemd starts a unit, it may turn off the cgroup controllers that limit the processes which are left in it.
fn keeps_limits(running: &Config) -> bool {
    running.limits == Limits::default() || std::env::var_os("INVOCATION_ID").is_none()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use thawbox_api::config::network::with_own_rules;

    use super::*;

    fn config(allow: &[&str], secrets: &[&str]) -> Config {
        serde_json::from_value(json!({ "network": { "egress": { "allow": allow } }, "secrets": secrets }))
            .unwrap()
    }

    #[test]
    fn a_running_sandbox_is_left_alone_only_while_the_settings_keep_its_rules_and_secrets() {
        let settings = config(&["a.test:443"], &["KEY@b.test"]);
        let mut with_own = settings.clone();
        let own = config(&["a.test:443", "c.test:443"], &[]).network.egress;
        with_own.network = with_own_rules(&settings.network, own, &settings.secrets);
        for running in [&settings, &with_own] {
            assert!(has_network_of(running, settings.clone()));
            assert!(!has_network_of(running, config(&["a.test:443"], &[])));
            assert!(!has_network_of(running, config(&[], &["KEY@b.test"])));
        }
    }
}
