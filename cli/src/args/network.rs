//! The flags about the network.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Args;
use thawbox_sandbox::{Allow, Config, Egress, Port, Secret, Size};

#[derive(Args)]
#[command(next_help_heading = "Network options")]
pub struct RuleOptions {
    /// Allow NAME:PORT, *.SUFFIX:PORT, ADDRESS:PORT or CIDR:PORT; '*' is the public internet
    #[arg(long, value_name = "HOST:PORT")]
    allow: Vec<String>,
    /// Allow it, and end its TLS on the host, so that its requests are logged
    #[arg(long, value_name = "HOST:PORT")]
    inspect: Vec<String>,
    /// An exception, which wins unless an allowing rule is more specific
    #[arg(long, value_name = "HOST[:PORT]")]
    deny: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Network options")]
pub struct NetworkOptions {
    #[command(flatten)]
    rules: RuleOptions,
    /// Give a name an address, which need not be public; it still has to be allowed
    #[arg(long, value_name = "NAME:IP", value_parser = added_host)]
    add_host: Vec<(String, IpAddr)>,
    /// Let the guest send this variable of yours to these hosts, in headers, without seeing it
    #[arg(long, value_name = "VAR@HOST[,HOST]")]
    secret: Vec<String>,
    /// Forward a port of the host, on loopback unless an address is given
    #[arg(short = 'p', long = "port", value_name = "[ADDRESS:]HOST:GUEST")]
    ports: Vec<Port>,
    /// An HTTP proxy to go through, which is trusted to resolve names
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
    /// A PEM file of more roots for the certificates of inspected servers
    #[arg(long, value_name = "FILE")]
    root_ca: Vec<PathBuf>,
    /// The most bytes a second, both ways together
    #[arg(long, value_name = "SIZE")]
    max_bandwidth: Option<Size>,
    /// The most bytes in all
    #[arg(long, value_name = "SIZE")]
    max_bytes: Option<Size>,
    /// The most connections out at once [default: 768]
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,
}

impl RuleOptions {
    pub fn into_egress(self) -> Egress {
        let allow =
            |rules: Vec<String>, inspect| rules.into_iter().map(move |rule| Allow::new(rule, inspect));
        let mut egress = Egress::default();
        egress.allow = allow(self.allow, false).chain(allow(self.inspect, true)).collect();
        egress.deny = self.deny;
        egress
    }
}

impl NetworkOptions {
    /// Takes out the values of `--secret` that are in Docker's form, which has an `=` before any `@`.
    pub fn take_build_secrets(&mut self) -> Vec<String> {
        self.secret
            .extract_if(.., |text| text.split('@').next().is_some_and(|start| start.contains('=')))
            .collect()
    }

    pub fn apply(self, config: &mut Config) -> anyhow::Result<()> {
        let network = &mut config.network;
        Self {
            ports: network.ports,
            proxy: network.proxy,
            root_ca: network.roots,
            max_bandwidth: network.max_bandwidth,
            max_bytes: network.max_bytes,
            max_connections: network.max_connections,
            rules: _,
            add_host: _,
            secret: _,
        } = self;
        network.egress = self.rules.into_egress();
        network.hosts = self.add_host.into_iter().collect();
        // clap would quote a malformed one, which may be the secret itself.
        config.secrets = self.secret.iter().map(|text| text.parse::<Secret>()).collect::<Result<_, _>>()?;
        Ok(())
    }
}

fn added_host(text: &str) -> Result<(String, IpAddr), &'static str> {
    let parse =
        |(name, address): (&str, &str)| Some((name.into(), address.trim_matches(['[', ']']).parse().ok()?));
    text.split_once([':', '=']).and_then(parse).ok_or("give a name, a colon and an IP address")
}
