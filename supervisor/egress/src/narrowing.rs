//! A second set of rules, by which the user of a sandbox gives up some of what its operator allows.

use std::net::IpAddr;

use crate::Rule;
use crate::error::Failure;
use crate::host::Host;

/// Extra `deny` rules with their exceptions. It can only take away from a policy.
#[derive(Clone, Debug, Default)]
pub struct Narrowing {
    /// The destinations to deny. A range also matches the names that resolve into it.
    pub deny: Vec<Rule>,
    /// The destinations that `deny` does not apply to.
    pub except: Vec<Rule>,
}

impl Narrowing {
    /// Says whether the destination is kept only because of its name.
    pub(crate) fn check(&self, host: &Host, address: Option<IpAddr>, port: u16) -> Result<bool, Failure> {
        let matches = |rule: &&Rule| rule.matches(host, address, port);
        let Some(deny) = self.deny.iter().find(matches) else { return Ok(false) };
        let exception = self.except.iter().filter(matches).map(Rule::is_for_names).min();
        exception.ok_or_else(|| Failure::Denied(deny.to_string()))
    }
}
