//! A running sandbox's network rules.

use super::Sandbox;
use crate::control::{Answer, Call};
use crate::{Config, Egress, Error};

impl Sandbox {
    /// Its settings as they are now, with its latest rules and the ports that the system has chosen.
    pub async fn config(&self) -> Result<Config, Error> {
        match self.route.call(Call::Config).await?.0 {
            Answer::Config(json) => Config::from_json(&json),
            _ => Err(Error::nonsense("supervisor")),
        }
    }

    /// Replaces its rules, and closes the connections that they do not allow. Its secrets' destinations stay
    /// allowed, unless they are denied. Its [`Egress::narrow`] stays, unless `egress` has one.
    pub async fn set_egress(&self, egress: &Egress) -> Result<(), Error> {
        let json = serde_json::to_string(egress).map_err(Error::system("pass on the rules"))?;
        self.route.call(Call::SetEgress(json)).await.map(drop)
    }

    /// Replaces its rules with ones that allow nothing, not even its secrets' destinations.
    #[doc(hidden)]
    pub async fn cut_off(&self) -> Result<(), Error> {
        let deny = self.config().await?.secrets.iter().flat_map(|secret| secret.rules()).collect();
        self.set_egress(&Egress { deny, ..Egress::default() }).await
    }
}
