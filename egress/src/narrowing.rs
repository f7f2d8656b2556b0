//! A second set of rules, by which the user of a sandbox gives up some of what its operator allows.

use std::net::IpAddr;

use crate::Rule;
use crate::error::Failure;
use crate::host::Host;

/// It allows nothing of its own.
#[derive(Clone, Debug, Default)]
pub struct Narrowing {
    /// What is given up. A range is also about the names that resolve into it.
    pub deny: Vec<Rule>,
    /// What is kept even so.
    pub except: Vec<Rule>,
}

impl Narrowing {
    /// Says whether the destination is kept only because of its name.
    pub(crate) fn judge(&self, host: &Host, address: Option<IpAddr>, port: u16) -> Result<bool, Failure> {
        let matches = |rule: &&Rule| rule.matches(host, address, port);
        let Some(deny) = self.deny.iter().find(matches) else { return Ok(false) };
        let exception = self.except.iter().filter(matches).map(Rule::is_for_names).min();
        exception.ok_or_else(|| Failure::Denied(deny.to_string()))
    }
}
