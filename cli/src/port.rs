//! `port`.

use clap::Args;
use thawbox_sandbox::{Host, Port};

use crate::stdio::print_line;

#[derive(Args)]
pub struct PortOptions {
    /// A sandbox's id or name
    id: String,
    /// The ports to forward, on loopback unless an address is given. A HOST of 0 takes a free one
    #[arg(value_name = "[ADDRESS:]HOST:GUEST")]
    ports: Vec<Port>,
    /// Stop forwarding this port of the host
    #[arg(long, value_name = "HOST")]
    close: Vec<u16>,
}

/// Prints the ports that it has opened, or all of them if it is asked for no change.
pub async fn port(host: &Host, PortOptions { id, ports, close }: PortOptions) -> anyhow::Result<()> {
    let sandbox = host.open(&id).await?;
    if ports.is_empty() && close.is_empty() {
        for port in sandbox.config().await?.network.ports {
            print_line(&port.to_string())?;
        }
    }
    for number in close {
        sandbox.close_port(number).await?;
    }
    for port in ports {
        print_line(&sandbox.open_port(port).await?.to_string())?;
    }
    Ok(())
}
