//! A sandbox's connections: out through its gate, and in through its ports.

mod ports;

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use ports::Ports;
use serde_json::json;
use thawbox_audit::Source;
use thawbox_egress::{Event, Gate, placeholder};
use thawbox_protocol::agent::{Bytes, Exec, Op};
use thawbox_protocol::network::{BUNDLE, PYTHON_FOLDER};
use thawbox_protocol::{network, objects};
use tokio::sync::OnceCell;
use tokio::task::JoinSet;

use super::{Journal, Supervisor, lock};
use crate::{Config, Egress, Error, Narrow, Network};

/// The variables by which programs that do not read the system's bundle are told of it.
const BUNDLE_VARIABLES: [&str; 7] = [
    "AWS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

pub struct Wiring {
    pub gate: Arc<Gate>,
    /// As they are now, with the ports that were chosen.
    settings: Mutex<Network>,
    /// Whether the rules in them have been replaced, for this sandbox or for the one that it is a fork of.
    pub has_own_rules: AtomicBool,
    ports: Mutex<Option<Ports>>,
    /// Set once the guest has the authority's certificate.
    trusted: OnceCell<()>,
}

impl Wiring {
    /// Fails, before any VM is started, if a secret, a file or a port cannot be had.
    pub fn new(config: &Config, journal: Arc<Journal>) -> Result<Self, Error> {
        let mut settings = config.network.clone();
        let sink = Arc::new(move |event: &Event| journal.note_traffic(event));
        let gate = Arc::new(Gate::new(settings.settings(&config.secrets, sink)?)?);
        let ports = Mutex::new(Some(Ports::bind(&mut settings.ports)?));
        let (settings, has_own_rules) = (Mutex::new(settings), AtomicBool::new(false));
        Ok(Self { gate, settings, has_own_rules, ports, trusted: OnceCell::new() })
    }

    pub fn settings(&self) -> MutexGuard<'_, Network> {
        lock(&self.settings)
    }
}

impl Supervisor {
    /// Serves the connections that the guest opens and those to its ports, which all end with this.
    pub(super) async fn serve_connections(self: &Arc<Self>) -> Infallible {
        let ports = lock(&self.wiring.ports).take();
        let (mut ports, mut tasks, seats) = (ports.unwrap_or_default(), JoinSet::new(), Arc::new(()));
        loop {
            tokio::select! {
                Some((port, channel)) = self.machine.monitor.accept() => match (port, self.wiring.gate.clone()) {
                    (network::PORT, _) if self.journal.admit().is_err() => {}
                    (network::PORT, gate) => drop(tasks.spawn(async move { gate.serve(channel).await })),
                    (objects::PORT, _) => self.serve_objects(channel, &seats),
                    _ => {}
                },
                visitor = ports.accept() => drop(tasks.spawn(self.clone().let_in(visitor))),
                Some(_) = tasks.join_next() => {}
                // A connection that is open could carry any number of requests unrecorded.
                () = self.log_fails(), if !tasks.is_empty() => tasks.shutdown().await,
            }
        }
    }

    /// Replaces the rules. The narrowing stays, unless they have one.
    pub(super) async fn set_egress(&self, egress: Egress) -> Result<(), Error> {
        self.change_rules(true, |old| Egress { narrow: egress.narrow.or(old.narrow), ..egress }).await
    }

    pub(super) async fn set_narrow(&self, narrow: Narrow) -> Result<(), Error> {
        self.change_rules(false, |old| Egress { narrow: Some(narrow), ..old }).await
    }

    async fn change_rules(&self, are_own: bool, change: impl FnOnce(Egress) -> Egress) -> Result<(), Error> {
        {
            let mut settings = self.wiring.settings();
            let new = Network { egress: change(settings.egress.clone()), ..settings.clone() };
            self.wiring.gate.set_policy(new.policy(&self.config.secrets)?);
            self.journal.record(Source::Supervisor, "policy", json!(new.egress));
            self.wiring.has_own_rules.fetch_or(are_own, Ordering::SeqCst);
            *settings = new;
        }
        // They apply already. But a pause that is under way may store the old ones, and then this must fail.
        drop(self.saving.lock().await);
        self.check_running()?;
        self.establish_trust().await
    }

    /// Does nothing unless something is inspected and the guest has yet to hear of the authority.
    pub(super) async fn establish_trust(&self) -> Result<(), Error> {
        if let Some(certificate) = self.wiring.gate.certificate()? {
            let install = || async { self.machine.ask(Op::Trust(certificate)).await.map(drop) };
            self.wiring.trusted.get_or_try_init(install).await?;
        }
        Ok(())
    }

    /// Gives a command the placeholders, and the way to the authority. They win over the image's variables, but
    /// not over its own.
    pub(super) fn add_network_variables(&self, exec: &mut Exec) {
        let mut ours: Vec<_> = self
            .config
            .secrets
            .iter()
            .map(|secret| (secret.env.as_str(), placeholder(&secret.env)))
            .collect();
        if self.wiring.trusted.initialized() {
            ours.extend(BUNDLE_VARIABLES.map(|name| (name, BUNDLE.into())));
            let images =
                self.image.settings.env.iter().rev().find_map(|setting| setting.strip_prefix("PYTHONPATH="));
            let own = exec.env.iter().rfind(|(name, _)| name == b"PYTHONPATH").map(|(_, path)| &path[..]);
            let rest = own.or(images.map(str::as_bytes)).filter(|path| !path.is_empty());
            let path = Vec::from_iter([PYTHON_FOLDER.as_bytes()].into_iter().chain(rest)).join(&b':');
            exec.env.push((Bytes::from("PYTHONPATH"), path.into()));
        }
        exec.env.splice(..0, ours.into_iter().map(|(name, value)| (Bytes::from(name), Bytes::from(value))));
    }
}
