//! A sandbox's connections: out through its egress proxy, and in through its ports.

mod ports;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use ports::ACCEPT_RETRY;
use ports::Ports;
use serde_json::json;
use thawbox_api::config::network::{policy, proxy, with_own_rules};
use thawbox_api::config::{Egress, Narrow, Network, Port};
use thawbox_api::{ClientSecrets, Config, Error, Secrets};
use thawbox_audit::Source;
use thawbox_egress::{Credentials, EgressProxy, Event, placeholder};
use thawbox_guest_protocol::agent::{BLOCKED_PORT, Bytes, Exec, Op, VARIABLES_PORT};
use thawbox_guest_protocol::network::{BUNDLE, PYTHON_FOLDER};
use thawbox_guest_protocol::{network, s3};
use thawbox_protocol::lock;
use thawbox_protocol::mux::Channel;
use thawbox_rootfs::ImageConfig;
use thawbox_state::SnapshotMeta;
use tokio::io::AsyncWriteExt;
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::JoinSet;

use crate::agent::{Agent, LONG_SILENCE};
use crate::audit::AuditSink;
use crate::s3::S3Mounts;

/// The variables by which programs that do not read the system's bundle are told of it.
const BUNDLE_VARIABLES: [&str; 8] = [
    "AWS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// How many answers about its variables and its blocked destinations a guest can have waiting.
const MAX_ANSWERS: usize = 8;

pub struct NetworkState {
    pub proxy: Arc<EgressProxy>,
    audit: Arc<AuditSink>,
    current: Mutex<Current>,
    ports: Ports,
    /// Set once the guest has the certificate of the authority that inspects its TLS.
    has_ca: OnceCell<()>,
}

struct Current {
    /// The sandbox's settings, with the latest rules and the ports that the system has chosen.
    config: Config,
    /// Whether the rules have been replaced, for this sandbox or for the one that it is a fork of.
    has_own_rules: bool,
    /// What a server's client has added. No save has it.
    credentials: Arc<Credentials>,
}

impl NetworkState {
    /// Fails, before any VM is started, if a secret, a file or a port cannot be had.
    pub fn new(
        config: &Config,
        secrets: &Secrets,
        saved: Option<&SnapshotMeta>,
        audit: Arc<AuditSink>,
    ) -> Result<Self, Error> {
        let sink = Arc::clone(&audit);
        let proxy = Arc::new(proxy(
            config,
            secrets.for_proxy(config)?,
            Arc::new(move |event: &Event| sink.note_traffic(event)),
        )?);
        if let Some(SnapshotMeta { network: (bytes, key), .. }) = saved {
            proxy.import_state(*bytes, key.as_deref())?;
        }
        let mut config = config.clone();
        let ports = Ports::default();
        for port in &mut config.network.ports {
            *port = ports.open(*port)?;
        }
        let has_own_rules = saved.is_some_and(|meta| meta.has_own_rules);
        let current = Mutex::new(Current { config, has_own_rules, credentials: Arc::default() });
        Ok(Self { proxy, audit, current, ports, has_ca: OnceCell::new() })
    }

    /// The sandbox's settings as they are now.
    pub fn config(&self) -> Config {
        lock(&self.current).config.clone()
    }

    pub fn has_own_rules(&self) -> bool {
        lock(&self.current).has_own_rules
    }

    /// Serves the connections that the guest opens and those to its ports, which all end with this.
    pub async fn serve(&self, agent: &Arc<Agent>, mounts: &S3Mounts, image: &ImageConfig) -> Infallible {
        let answers = Arc::new(Semaphore::new(MAX_ANSWERS));
        let _ports = self.ports.close_on_drop();
        let mut tasks = JoinSet::new();
        loop {
            tokio::select! {
                Some((port, channel)) = agent.vm.monitor.accept() => match (port, self.proxy.clone()) {
                    (network::PORT, _) if self.audit.ensure_writable().is_err() => {}
                    (network::PORT, proxy) => drop(tasks.spawn(async move { proxy.serve(channel).await })),
                    (s3::PORT, _) => mounts.serve(channel),
                    (VARIABLES_PORT | BLOCKED_PORT, _) => {
                        if let Ok(permit) = answers.clone().try_acquire_owned() {
                            let json = if port == BLOCKED_PORT { self.blocked() } else { self.variables(image) };
                            tasks.spawn(async move { drop((answer(channel, json).await, permit)) });
                        }
                    }
                    _ => {}
                },
                inbound = self.ports.accept() => {
                    tasks.spawn(inbound.forward(agent.clone(), self.proxy.clone(), self.audit.clone()));
                }
                Some(_) = tasks.join_next() => {}
                // A connection that is open could carry any number of requests unrecorded.
                () = self.audit.failed(), if !tasks.is_empty() => tasks.shutdown().await,
                // The kernel would otherwise deliver what is in their buffers whenever the network is back.
                _ = agent.vm.monitor.holds.fence.begun(), if !tasks.is_empty() => tasks.shutdown().await,
            }
        }
    }

    /// What the sandbox adds to each command's variables, for a server in the guest that starts commands itself.
    fn variables(&self, image: &ImageConfig) -> String {
        let mut exec = Exec::default();
        exec.env.extend(
            self.config().env.into_iter().map(|(name, value)| (Bytes::from(name), Bytes::from(value))),
        );
        self.add_variables(&mut exec, image);
        let mut all = json!({ "E2B_SANDBOX": "true", "E2B_SANDBOX_ID": self.audit.id });
        for (name, value) in &exec.env {
            all[&*String::from_utf8_lossy(name)] = json!(String::from_utf8_lossy(value));
        }
        all.to_string()
    }

    fn blocked(&self) -> String {
        let describe = |(destination, age): (String, Duration)| json!({ "destination": destination, "age_ms": age.as_millis() as u64 });
        json!(Vec::from_iter(self.audit.blocked.list().into_iter().map(describe))).to_string()
    }

    pub fn has_connections(&self) -> bool {
        self.proxy.transport.any_open()
    }

    /// Before a stop: delivers the streams that programs have finished sending, and resets the other connections.
    pub async fn drain(&self) {
        self.proxy.transport.drain().await;
    }

    /// At a stop: records the connections and requests that are still under way.
    pub fn record_unfinished(&self) {
        for event in self.proxy.unfinished() {
            let reason = event.reason.clone().or(Some("the sandbox stopped first".into()));
            self.audit.note_traffic(&Event { reason, ..event });
        }
    }

    /// Gives a last pause today's rules and byte count, so that no crash loosens either.
    pub fn update_last_pause(&self, meta: &mut SnapshotMeta) {
        let current = lock(&self.current);
        meta.config.network.clone_from(&current.config.network);
        meta.config.secrets.clone_from(&current.config.secrets);
        meta.has_own_rules = current.has_own_rules;
        meta.network.0 = self.proxy.export_state().0;
    }

    /// Replaces the rules. The narrowing stays, unless they have one.
    pub fn set_egress(&self, mut egress: Egress) -> Result<(), Error> {
        let mut current = lock(&self.current);
        let Config { network, secrets, .. } = &current.config;
        egress.narrow = egress.narrow.take().or(network.egress.narrow.clone());
        let network = with_own_rules(network, egress, secrets);
        self.apply(&mut current, network)?;
        current.has_own_rules = true;
        Ok(())
    }

    pub fn set_narrow(&self, narrow: Narrow) -> Result<(), Error> {
        let mut current = lock(&self.current);
        let mut network = current.config.network.clone();
        network.egress.narrow = Some(narrow);
        self.apply(&mut current, network)
    }

    fn apply(&self, current: &mut Current, network: Network) -> Result<(), Error> {
        self.enforce(&network, current)?;
        self.audit.record(Source::Supervisor, "policy", json!(network.egress));
        current.config.network = network;
        Ok(())
    }

    fn enforce(&self, network: &Network, current: &Current) -> Result<(), Error> {
        let mut policy = policy(network, &current.config.secrets)?;
        policy.set_credentials(current.credentials.clone());
        self.proxy.set_policy(policy);
        Ok(())
    }

    /// They hold from the next request on. A connection to one of their hosts that is not inspected yet is reset.
    pub fn set_client_secrets(&self, secrets: &ClientSecrets) -> Result<(), Error> {
        let mut current = lock(&self.current);
        current.credentials = secrets.for_proxy()?.into();
        for value in secrets.values() {
            self.audit.log().redactor.observe_secret(value);
        }
        self.enforce(&current.config.network, &current)?;
        let of_variables = secrets.variables.iter().flat_map(|secret| &secret.hosts);
        let hosts = BTreeSet::from_iter(secrets.headers.keys().chain(of_variables));
        self.audit.record(Source::Supervisor, "secrets", json!({ "hosts": hosts }));
        Ok(())
    }

    /// Returns `port` with any that the system has chosen.
    pub fn open_port(&self, port: Port) -> Result<Port, Error> {
        self.audit.ensure_writable()?;
        let mut current = lock(&self.current);
        let ports = &mut current.config.network.ports;
        let port = self.ports.open(port)?;
        ports.push(port);
        self.audit.record(Source::Supervisor, "ports", json!({ "ports": ports }));
        Ok(port)
    }

    /// Closes the host's port with this `number`, on every address.
    pub fn close_port(&self, number: u16) -> Result<(), Error> {
        let mut current = lock(&self.current);
        let ports = &mut current.config.network.ports;
        if ports.extract_if(.., |port| port.host.port() == number).count() == 0 {
            return Err(Error::Invalid(format!("the host's port {number} does not lead to this sandbox")));
        }
        self.ports.close(number);
        self.audit.record(Source::Supervisor, "ports", json!({ "ports": ports }));
        Ok(())
    }

    /// Does nothing unless something is inspected and the guest has yet to get the authority's certificate.
    pub async fn install_ca(&self, agent: &Agent) -> Result<(), Error> {
        if let Some(certificate) = self.proxy.certificate()? {
            let install = || async { agent.ask(Op::InstallCa(certificate), LONG_SILENCE).await.map(drop) };
            self.has_ca.get_or_try_init(install).await?;
        }
        Ok(())
    }

    /// Gives a command the secrets' placeholders, and the way to the authority. They win over the variables of the
    /// `image`, but not over its own.
    pub fn add_variables(&self, exec: &mut Exec, image: &ImageConfig) {
        let current = lock(&self.current);
        let secrets = current.config.secrets.iter();
        let mut ours: Vec<_> =
            secrets.map(|secret| (secret.env.as_str(), placeholder(&secret.env))).collect();
        if self.has_ca.initialized() {
            ours.extend(BUNDLE_VARIABLES.map(|name| (name, BUNDLE.into())));
            let images = image.env.iter().rev().find_map(|setting| setting.strip_prefix("PYTHONPATH="));
            let own = exec.env.iter().rfind(|(name, _)| name == b"PYTHONPATH").map(|(_, path)| &path[..]);
            let rest = own.or(images.map(str::as_bytes)).filter(|path| !path.is_empty());
            let path = Vec::from_iter([PYTHON_FOLDER.as_bytes()].into_iter().chain(rest)).join(&b':');
            exec.env.push((Bytes::from("PYTHONPATH"), path.into()));
        }
        exec.env.splice(..0, ours.into_iter().map(|(name, value)| (Bytes::from(name), Bytes::from(value))));
    }
}

async fn answer(mut channel: Channel, json: String) -> io::Result<()> {
    channel.write_all(json.as_bytes()).await?;
    channel.shutdown().await
}
