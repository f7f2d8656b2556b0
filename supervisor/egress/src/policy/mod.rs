//! Decides what may be reached. It never touches the network.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use crate::error::Failure;
use crate::host::{Host, is_public};
use crate::{Credentials, Error, Narrowing, Rule};

/// The rules that say which destinations a sandbox may reach. With no rule, nothing is allowed.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Each rule, and whether it has TLS inspected.
    allow: Vec<(Rule, bool)>,
    deny: Vec<Rule>,
    hosts: BTreeMap<String, IpAddr>,
    narrowing: Narrowing,
    ceiling: Option<Box<Ceiling>>,
    pub(crate) credentials: Arc<Credentials>,
}

/// The terms on which a destination may be reached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Decision {
    /// Where to connect, if no resolver is needed.
    pub address: Option<IpAddr>,
    pub inspects: bool,
    /// Whether TLS and HTTP may name only the destination itself.
    pub pins_server_name: bool,
}

impl Policy {
    /// Adds an `allow` rule. With `inspect`, the host terminates the TLS connections that it matches.
    pub fn allow(&mut self, rule: Rule, inspect: bool) {
        self.allow.push((rule, inspect));
    }

    /// Adds a `deny` rule, which wins over any `allow` rule that is not more specific. `*` is the default, and
    /// changes nothing.
    pub fn deny(&mut self, rule: Rule) {
        if !rule.is_for_everything() {
            self.deny.push(rule);
        }
    }

    /// Gives a name an address, which need not be public. That alone does not allow it.
    pub fn add_host(&mut self, name: &str, address: IpAddr) -> Result<(), Error> {
        let Some(Host::Name(name)) = Host::parse(name) else { return Err(Error::Name(name.into())) };
        self.hosts.insert(name, address.to_canonical());
        Ok(())
    }

    /// Takes away from what the other rules allow.
    pub fn narrow(&mut self, narrowing: Narrowing) {
        self.narrowing = narrowing;
    }

    /// Takes away what `ceiling` does not let through, and inspects what that inspects.
    pub fn limit(&mut self, ceiling: Ceiling) {
        self.ceiling = Some(Box::new(ceiling));
    }

    /// Inspects the hosts of `credentials` that the rules allow, and adds those to their requests.
    pub fn set_credentials(&mut self, credentials: Arc<Credentials>) {
        self.credentials = credentials;
    }

    /// Whether all the hosts of `wanted` are allowed, on its port or else on some port.
    pub fn covers(&self, wanted: &Rule) -> bool {
        match (wanted.only_host(), wanted.port) {
            (Some(host), Some(port)) => self.check(&host, port).is_ok(),
            (Some(host), None) => self.check_lookup(&host).is_ok(),
            (None, _) => self.allow.iter().any(|(rule, _)| rule.includes(wanted)),
        }
    }

    /// Whether any rule has TLS inspected.
    pub fn inspects(&self) -> bool {
        self.allowing_rules().any(|(_, inspects)| *inspects) || !self.credentials.is_empty()
    }

    /// The `allow` rules of this policy and of its ceiling.
    fn allowing_rules(&self) -> impl Iterator<Item = &(Rule, bool)> {
        self.allow.iter().chain(self.ceiling.iter().flat_map(|ceiling| &ceiling.settings.allow))
    }

    pub(crate) fn check(&self, host: &Host, port: u16) -> Result<Decision, Failure> {
        let address = match host {
            Host::Name(name) => self.hosts.get(name).copied(),
            Host::Address(address) => Some(*address),
        };
        let limit = self.ceiling.as_ref().map(|ceiling| ceiling.check(|policy| policy.check(host, port)));
        let decision = match (self.check_own_rules(host, address, port), limit) {
            (own, None) => own?,
            // A denial says more than a missing rule: it also holds for the names inside TLS and HTTP.
            (_, Some(Err(failure @ Failure::Denied(_)))) | (Err(failure), _) | (_, Some(Err(failure))) => {
                return Err(failure);
            }
            (Ok(own), Some(Ok(limit))) => Decision {
                address,
                inspects: own.inspects || limit.inspects,
                pins_server_name: own.pins_server_name || limit.pins_server_name,
            },
        };
        let is_kept_by_name = self.narrowing.check(host, address, port)?;
        let inspects = decision.inspects || self.credentials.are_for(host, port);
        let pins_server_name = decision.pins_server_name || is_kept_by_name || inspects;
        Ok(Decision { address, inspects, pins_server_name })
    }

    /// Applies only `allow` and `deny`, without the narrowing and the ceiling.
    fn check_own_rules(&self, host: &Host, address: Option<IpAddr>, port: u16) -> Result<Decision, Failure> {
        let allows_address =
            |rule: &Rule| !matches!(host, Host::Address(address) if !rule.can_allow(*address));
        let allowing = || {
            self.allow.iter().filter(|(rule, _)| rule.matches(host, address, port) && allows_address(rule))
        };
        let best = allowing().map(|(rule, _)| rule).max_by_key(|rule| rule.specificity());
        let beats = |deny: &&Rule| best.is_none_or(|best| deny.specificity() >= best.specificity());
        if let Some(deny) = self.deny.iter().filter(beats).find(|deny| deny.matches(host, address, port)) {
            return Err(Failure::Denied(deny.to_string()));
        }
        let best = best.ok_or_else(|| Failure::NotAllowed(host.with_port(port)))?;
        let inspects = allowing().any(|(_, inspects)| *inspects);
        Ok(Decision { address, inspects, pins_server_name: inspects || best.is_for_names() })
    }

    /// A name may be looked up if it is allowed on any port.
    pub(crate) fn check_lookup(&self, host: &Host) -> Result<(), Failure> {
        // No rule can name port 0, so it stands for all the ports that none names.
        let rules = self.allowing_rules().map(|(rule, _)| rule).chain(&self.narrowing.except);
        let mut ports = rules.map(|rule| rule.port.unwrap_or(0));
        match self.check(host, 0) {
            _ if ports.any(|port| self.check(host, port).is_ok()) => Ok(()),
            Err(Failure::NotAllowed(_)) => Err(Failure::NoPortAllowed(host.to_string())),
            verdict => verdict.map(drop),
        }
    }

    /// Checks an address that DNS has returned for `name`.
    pub(crate) fn check_resolved(&self, name: &Host, address: IpAddr, port: u16) -> Result<(), Failure> {
        let address = address.to_canonical();
        self.narrowing.check(name, Some(address), port)?;
        if let Some(ceiling) = &self.ceiling {
            ceiling.check(|policy| policy.check_resolved(name, address, port))?;
        }
        if !is_public(address) && self.check_own_rules(&Host::Address(address), Some(address), port).is_err()
        {
            return Err(Failure::NotPublic(address, name.to_string()));
        }
        // Anybody can give a name to an address in a range that is denied.
        self.check_own_rules(name, Some(address), port).map(drop)
    }

    /// Whether a connection to `host` may ask its server for `server_name`, in TLS's SNI or in an HTTP request.
    pub(crate) fn accepts_server_name(
        &self,
        host: &Host,
        port: u16,
        decision: Decision,
        server_name: &str,
    ) -> bool {
        match Host::parse(server_name) {
            Some(server_name) if server_name == *host => true,
            _ if decision.pins_server_name => false,
            server_name => !server_name
                .is_some_and(|server_name| matches!(self.check(&server_name, port), Err(Failure::Denied(_)))),
        }
    }
}

/// Caps the rules that a sandbox got under a server's earlier settings by the server's current settings. It can
/// only take away from a policy.
#[derive(Clone, Debug)]
pub struct Ceiling {
    settings: Policy,
    exceptions: Vec<Exception>,
}

/// A sandbox's rules, which stay valid only for what the server's settings at that time did not allow.
#[derive(Clone, Debug)]
struct Exception {
    rules: Policy,
    settings: Policy,
}

impl Ceiling {
    /// Lets through what the current `settings` allow.
    pub fn new(settings: Policy) -> Self {
        Self { settings, exceptions: Vec::new() }
    }

    /// Also lets through what `rules` allow and the `settings` of their time did not, unless it has been `denied`
    /// since, however broadly.
    pub fn except(&mut self, mut rules: Policy, settings: Policy, mut denied: Vec<Rule>) {
        denied.retain(|rule| !rule.is_for_everything());
        rules.narrow(Narrowing { deny: denied, except: Vec::new() });
        self.exceptions.push(Exception { rules, settings });
    }

    fn check<T>(&self, check: impl Fn(&Policy) -> Result<T, Failure>) -> Result<T, Failure> {
        check(&self.settings).or_else(|failure| {
            let mut beyond = self.exceptions.iter().filter(|exception| check(&exception.settings).is_err());
            beyond.find_map(|exception| check(&exception.rules).ok()).ok_or(failure)
        })
    }
}
