//! `serve`.

use std::env;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::anyhow;
use clap::Args;
use thawbox_sandbox::Host;
use thawbox_server::{OnShutdown, Settings, Tls, log};
use thawbox_supervisor::Node;

use crate::args::{SandboxOptions, word};

/// Changes the default of `on_shutdown`, so that a unit can do that and still leave the choice to a config file.
const ON_SHUTDOWN: &str = "THAWBOX_ON_SHUTDOWN";

#[derive(Args)]
pub struct ServeOptions {
    /// ADDRESS:PORT, or a port on loopback; with port 0, the system chooses [default: 127.0.0.1:7070]
    #[arg(long, value_name = "ADDR", value_parser = Settings::parse_address)]
    listen: Option<SocketAddr>,
    /// A file with a line `TENANT KEY` for each key, beside the one in THAWBOX_API_KEY
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// Keep this many guests of an image or a snapshot restored and waiting
    #[arg(long, value_name = "[TEMPLATE=]N", value_parser = pool)]
    pool: Vec<(String, usize)>,
    /// The most sandboxes that run at once [default: 64]
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<usize>,
    /// What SIGTERM does to the sandboxes that run [default: $THAWBOX_ON_SHUTDOWN, or pause]
    #[arg(long, value_name = "pause|remove|keep", value_parser = word::<OnShutdown>)]
    on_shutdown: Option<OnShutdown>,
    /// Do not serve: pause the sandboxes that a server has left running, and exit
    #[arg(long, exclusive = true)]
    pause_all: bool,
    /// What follows PORT-ID. in the host names of sandboxes [default: localhost:PORT]
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// Speak HTTPS, with this certificate and its chain in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
    /// Speak HTTPS, with a certificate for the domain from an authority that the server makes and keeps
    #[arg(long, conflicts_with = "tls_key")]
    generate_certificate: bool,
    /// A registry from which the tenants' builds may pull, such as docker.io
    #[arg(long, value_name = "HOST[:PORT]")]
    registry: Vec<String>,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

/// All that it writes is JSON, even why it has failed.
pub async fn serve(host: Host, options: ServeOptions) -> anyhow::Result<u8> {
    let _log = log::start();
    let report = |text: &str| tracing::info!(target: log::TARGET, text, "progress");
    let Err(error) = run(host.as_ref().clone().with_progress(report), options).await else { return Ok(0) };
    tracing::error!(target: log::TARGET, %error, "failed");
    Ok(crate::FAILURE)
}

async fn run(node: Node, options: ServeOptions) -> anyhow::Result<()> {
    let ServeOptions {
        listen,
        keys,
        pool,
        max_sandboxes,
        on_shutdown,
        pause_all,
        domain,
        tls_certificate,
        tls_key,
        generate_certificate,
        registry,
        sandbox,
    } = options;
    if pause_all {
        return Ok(thawbox_server::pause_left_running(&node).await?);
    }
    let default_on_shutdown =
        env::var(ON_SHUTDOWN).ok().filter(|text| !text.is_empty()).map(|text| word(&text));
    let default_on_shutdown =
        default_on_shutdown.transpose().map_err(|error| anyhow!("{ON_SHUTDOWN}: {error}"))?;
    let mut settings = sandbox.config.as_deref().map(Settings::load).transpose()?.unwrap_or_default();
    settings.listen = listen.or(settings.listen);
    settings.keys = keys.or(settings.keys);
    settings.pools.extend(pool);
    settings.max_sandboxes = max_sandboxes.or(settings.max_sandboxes);
    settings.on_shutdown = on_shutdown.or(settings.on_shutdown).or(default_on_shutdown);
    settings.generate_certificate |= generate_certificate;
    settings.registries.extend(registry);
    settings.domain = domain.or(settings.domain);
    settings.tls =
        tls_certificate.zip(tls_key).map(|(certificate, key)| Tls { certificate, key }).or(settings.tls);
    Ok(thawbox_server::serve(node, sandbox.into_config()?, settings).await?)
}

fn pool(text: &str) -> Result<(String, usize), &'static str> {
    let (template, size) = text.rsplit_once('=').unwrap_or(("default", text));
    Ok((
        template.into(),
        size.parse().map_err(|_| "give a number, or the name of an image or a snapshot, = and a number")?,
    ))
}
