//! Gives a sandbox its folder, its audit log, its network and its VM.

mod builder;
mod idle;
mod plan;
mod request;

use std::fs::File;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use builder::{StartedVm, VmBuilder};
pub use idle::IdleVm;
use plan::{Saved, StartPlan};
pub use request::{StartOptions, StartRequest, StartSource};
use serde_json::json;
use thawbox_api::config::{Accel, MemoryBackend, s3, worktree};
use thawbox_api::{ClientSecrets, Error, SandboxSpec};
use thawbox_audit::{CREATE, FORMAT, PAUSE, ROLLBACK, Source};
use thawbox_guest_protocol::agent::Op;
use thawbox_protocol::monitor::jail::JailFeature;
use thawbox_protocol::text::printable;
use thawbox_state::{Labels, LockedSandboxDir, SandboxDir, SnapshotMeta};
use thawbox_store::IoContext;
use thawbox_vmm_client::{BaseSnapshot, Console, FirstCommand, Snapshot, Vm, settle, spawn_blocking};
use tokio::net::UnixListener;

use crate::agent::Agent;
use crate::audit::{AuditSink, CommandAudit, VolumeAudit};
use crate::instance::{Image, Instance};
use crate::lease::Lease;
use crate::metrics::{MetricSources, Metrics};
use crate::network::NetworkState;
use crate::s3::S3Mounts;
use crate::{Node, diagnostics};

/// How a sandbox was started.
#[derive(Clone, Debug)]
pub struct StartReport {
    /// Whether a kernel had to boot first: for this sandbox, or for its base snapshot.
    pub cold: bool,
    /// How its memory arrives, unless it was booted.
    pub memory_backend: Option<MemoryBackend>,
    /// What runs it. It is never [`Accel::Auto`].
    pub accel: Accel,
    /// How long it took to find or build the kernel, the image and the base snapshot.
    pub prepare: Duration,
    /// How long it then took to spawn the monitor, and to restore or boot the guest.
    pub machine: Duration,
}

pub struct StartedSandbox {
    pub instance: Instance,
    pub dir: LockedSandboxDir,
    pub listener: UnixListener,
    /// The base snapshot that it was restored from.
    pub base: Option<BaseSnapshot>,
    pub report: StartReport,
    /// The command with whose end it is removed.
    pub remove_after: Option<u32>,
}

/// If it fails or is cancelled, a new sandbox is gone, and a paused one is still paused.
pub async fn start(
    node: &Node,
    request: StartRequest,
    idle: Option<IdleVm>,
    command: &FirstCommand,
) -> Result<StartedSandbox, Error> {
    let began = Instant::now();
    let StartRequest { id, source, secrets, options } = request;
    let is_resume = matches!(source, StartSource::Resume(_));
    let StartPlan { spec, image, saved, dir } =
        StartPlan::new(node, &id, source, &secrets, options.server_record.as_deref()).await?;
    diagnostics::attach(&node.home, &id);
    let spec = Arc::new(spec);
    let store = &spec.config().s3;
    let saved_meta = saved.as_ref().map(|saved| &saved.record.meta);

    let credentials = if store.mounts.is_empty() { None } else { Some(secrets.s3().await?) };
    let gateway =
        credentials.map(|source| s3::gateway(store, &id, source, node.progress.clone())).transpose()?;
    let builder = VmBuilder::new(node, &spec, &id, command)?;
    if let Some((gateway, fence)) = gateway.as_ref().zip(builder.launcher.fence.clone()) {
        gateway.set_gate(move || fence.wait());
    }
    let audit = AuditSink::open(&node.home.audit_logs(), &id, &spec, &secrets, node.progress.clone())?;
    // The log of a paused sandbox is new too if somebody has removed it.
    if audit.log().is_empty() {
        record_creation(&audit, &dir.get().dir, &image, &spec)?;
        for advice in worktree::advice(&spec.machine.volumes) {
            (node.progress)(&advice);
        }
    }
    let network = Arc::new(NetworkState::new(spec.config(), &secrets, saved_meta, audit.clone())?);
    if options.client_secrets != ClientSecrets::default() {
        network.set_client_secrets(&options.client_secrets)?;
    }

    let console = open_console(node, &spec, is_resume)?;
    let idle = idle.filter(|idle| idle.fits(&spec, saved.as_ref().map(|saved| &saved.record)));
    let StartedVm { mut vm, base, asked, settings } = match (&saved, idle) {
        (_, Some(idle)) => idle.assign(&spec, dir.get()).await?,
        (Some(saved), None) => restore(node, &builder, saved, dir.get(), &console).await?,
        (None, None) => builder.start_image(&console).await?,
    };
    if options.becomes_template {
        settle(&mut vm, spec.machine.boot_timeout).await?;
    }
    if is_resume {
        // It stays paused until the guest has shown that it runs.
        if let Err(error) = vm.ask(Op::Ping).await {
            return Err(after_failed_resume(error.into(), dir.get(), &audit));
        }
    }
    let listener = dir.get().listen()?;
    if is_resume {
        if let Some(record) = &options.server_record {
            dir.get().dir.write_server_record(record)?;
        }
        dir.get().set_resumed()?;
    }
    // Nothing can fail from here on.
    let report = StartReport {
        cold: vm.backend.is_none() || base.as_ref().is_some_and(|base| base.is_new),
        memory_backend: vm.backend,
        accel: spec.machine.accel,
        prepare: asked - began,
        machine: asked.elapsed(),
    };
    record_start(node, &audit, &spec, &report, &vm, saved_meta);
    if let Some(rollback) = dir.get().dir.rollback().filter(|_| is_resume) {
        (node.progress)(&format!("sandbox {id} {rollback}"));
    }

    let lease = Arc::new(Lease::new(spec.lease.initial, spec.lease.extension));
    let agent = Arc::new(Agent::new(vm));
    let volumes = Arc::new(VolumeAudit::new(&spec.machine.volumes, agent.clone(), audit.clone()));
    let commands = Arc::new(CommandAudit::new(
        agent.clone(),
        audit.clone(),
        volumes.clone(),
        lease.clone(),
        spec.audit.output,
    ));
    for pid in saved_meta.iter().flat_map(|meta| &meta.commands) {
        commands.inherit(*pid);
    }
    let s3 = Arc::new(S3Mounts::new(store, gateway, agent.clone(), audit.clone(), saved.is_some()));
    let metrics = Metrics::new(MetricSources {
        id: id.clone(),
        spec: spec.clone(),
        agent: agent.clone(),
        proxy: network.proxy.clone(),
        gateway: s3.gateway.clone(),
        commands: commands.clone(),
        audit: audit.clone(),
    });
    let image = Image { name: image, settings };
    let main_pid = OnceLock::new();
    let remove_after = saved_meta.and_then(|meta| meta.remove_after);
    let instance = Instance {
        id,
        node: node.clone(),
        spec,
        image,
        agent,
        lease,
        audit,
        volumes,
        commands,
        network,
        s3,
        metrics,
        main_pid,
    };
    Ok(StartedSandbox { instance, dir: dir.keep(), listener, base, report, remove_after })
}

/// A guest that had hung when it was paused, and still does, goes back to the pause before that, if there is one.
fn after_failed_resume(error: Error, dir: &LockedSandboxDir, audit: &AuditSink) -> Error {
    if !matches!(error, Error::GuestUnresponsive(_)) {
        return error;
    }
    match dir.roll_back("its guest had hung when it was paused, and does not answer") {
        Ok(Some(rollback)) => {
            audit.record(Source::Supervisor, ROLLBACK, json!(rollback));
            audit.close(PAUSE, json!({}));
            Error::RolledBack(dir.dir.id.clone(), rollback)
        }
        Ok(None) => error,
        Err(error) => error,
    }
}

async fn restore(
    node: &Node,
    builder: &VmBuilder<'_>,
    saved: &Saved,
    dir: &LockedSandboxDir,
    console: &Console,
) -> Result<StartedVm, Error> {
    let manifest = saved.record.manifest.clone();
    let snapshot = match saved.remote.clone() {
        Some(remote) => {
            // A host that cannot run it downloads nothing.
            Snapshot::check(&manifest, &builder.launcher).await?;
            spawn_blocking(move || remote.open(&manifest)).await?
        }
        None => node.open_snapshot(manifest).await?,
    };
    dir.set_base(&saved.record)?;
    builder.start_snapshot(snapshot, &saved.record.meta, console).await
}

fn open_console(node: &Node, spec: &SandboxSpec, is_resume: bool) -> Result<Console, Error> {
    let Some(path) = &spec.machine.console else { return Ok(Console::default()) };
    if !is_resume {
        return Ok(Console::writing_to(File::create(path).io_context("create", path)?));
    }
    // No flag can move the console of a paused sandbox, so it must be able to resume without one.
    let file = File::options().append(true).create(true).open(path).io_context("open", path);
    let warn = |error| (node.progress)(&format!("{error}; the console will not be kept"));
    Ok(file.map_err(warn).map(Console::writing_to).unwrap_or_default())
}

fn record_creation(
    audit: &AuditSink,
    dir: &SandboxDir,
    image: &str,
    spec: &SandboxSpec,
) -> Result<(), Error> {
    let mut config = spec.config().clone();
    // The variables' values are their user's.
    config.env.values_mut().for_each(String::clear);
    let Labels { template, session, user, .. } = dir.labels();
    let details = json!({
        "format": FORMAT,
        "sandbox": dir.id,
        "template": template,
        "session": session,
        "user": user,
        "name": config.name,
        "image": image,
        "cpus": spec.machine.size.cpus,
        "memory": spec.machine.size.memory,
        "disk": spec.machine.size.disk,
        "retention_seconds": spec.audit.retention.map(|time| time.as_secs()),
        "settings": serde_json::to_value(&config).ok(),
    });
    audit.record_before(CREATE, details).and_then(|_| audit.ensure_writable())
}

/// Also warns the user if the cgroup limits could not be applied.
fn record_start(
    node: &Node,
    audit: &AuditSink,
    spec: &SandboxSpec,
    report: &StartReport,
    vm: &Vm,
    saved: Option<&SnapshotMeta>,
) {
    let missing = JailFeature::ALL
        .into_iter()
        .filter_map(|feature| vm.missing_jail_features.iter().find(|found| found.0 == feature));
    if let Some((_, cause)) = missing.clone().find(|(feature, _)| *feature == JailFeature::Cgroup) {
        (node.progress)(&format!("the limits do not apply: {}", printable(cause)));
    }
    let details = json!({
        "cold": report.cold,
        "accel": report.accel,
        "saved_by": saved.map(|meta| &meta.sandbox),
        "jail": spec.machine.jail,
        "jail_lacks": missing.map(|(feature, _)| feature).collect::<Vec<_>>(),
    });
    audit.record(Source::Supervisor, "start", details);
}
