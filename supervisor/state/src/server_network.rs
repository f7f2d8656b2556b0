//! The network that a server's latest settings give one of its sandboxes. It is kept in the sandbox's folder, so that
//! the settings hold when the command line resumes or forks the sandbox.

use std::fs;

use serde::{Deserialize, Serialize};
use thawbox_api::config::{Config, Network, Secret};
use thawbox_api::error::{Error, system_error};
use thawbox_store::{AtomicFile, IoContext};

use crate::home::unless_missing;
use crate::{SandboxDir, SnapshotMeta};

const FILE: &str = "network.json";

/// The part of a server's settings that binds a sandbox whoever resumes it.
#[derive(Serialize, Deserialize)]
pub struct ServerNetwork {
    network: Network,
    secrets: Vec<Secret>,
}

impl ServerNetwork {
    /// Binds the sandbox in `dir` to the network and the secrets of these settings.
    pub fn store(dir: &SandboxDir, Config { network, secrets, .. }: Config) -> Result<(), Error> {
        let json = serde_json::to_vec(&Self { network, secrets })
            .map_err(system_error("store the network's settings"))?;
        let path = dir.path.join(FILE);
        if fs::read(&path).is_ok_and(|stored| stored == json) {
            return Ok(());
        }
        Ok(AtomicFile::write_whole(&path, &json)?)
    }

    /// `None` unless a server has started since the sandbox was created.
    pub fn load(dir: &SandboxDir) -> Result<Option<Self>, Error> {
        let path = dir.path.join(FILE);
        let read = fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?));
        unless_missing(read.io_context("read", &path))
    }

    /// The sandbox's settings with this network. It gets no new secret, whose variable only the server may have.
    pub fn apply(self, meta: &SnapshotMeta) -> Config {
        let Self { mut network, secrets } = self;
        network.egress.narrow.clone_from(&meta.config.network.egress.narrow);
        let mut config = meta.config.clone();
        config.network = network;
        config.secrets = secrets;
        let mut config = meta.keep_own_rules(config);
        config.secrets.retain(|secret| meta.config.secrets.contains(secret));
        config
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::SnapshotRecord;

    #[test]
    fn the_fixture_replaces_a_sandboxs_network_and_withdraws_its_secrets() {
        let stored = include_str!("../fixtures/network.json");
        let network: ServerNetwork = serde_json::from_str(stored).unwrap();
        assert_eq!(json!(network), stored.parse::<Value>().unwrap());

        let mut meta = SnapshotRecord::decode(include_bytes!("../fixtures/record-1"), &"it").unwrap().meta;
        meta.config.secrets =
            ["KEY@c.example", "WITHDRAWN@c.example"].map(|text| text.parse().unwrap()).into();
        let config = network.apply(&meta);
        assert_eq!(config.network.egress.deny, ["b.example"]);
        assert_eq!(config.secrets, meta.config.secrets[..1]);
    }
}
