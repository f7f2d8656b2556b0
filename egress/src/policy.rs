//! Decides what may be reached. It never touches the network.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::error::Failure;
use crate::host::{Host, is_public};
use crate::{Error, Narrowing, Rule};

/// With no rule, nothing is allowed.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// With whether each inspects.
    allow: Vec<(Rule, bool)>,
    deny: Vec<Rule>,
    hosts: BTreeMap<String, IpAddr>,
    narrowing: Narrowing,
}

/// The terms on which a destination may be reached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Permit {
    /// Where to connect, if no resolver is needed.
    pub address: Option<IpAddr>,
    pub inspects: bool,
    /// Whether TLS and HTTP may name only the destination itself.
    pub is_for_one_name: bool,
}

impl Policy {
    /// With `inspect`, TLS to whatever the rule matches ends on the host.
    pub fn allow(&mut self, rule: Rule, inspect: bool) {
        self.allow.push((rule, inspect));
    }

    /// It wins over any allowing rule that is not more specific. `*` is the default, and changes nothing.
    pub fn deny(&mut self, rule: Rule) {
        self.deny.extend(Some(rule).filter(|rule| !rule.is_for_any_host() || rule.port.is_some()));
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

    /// Whether all the hosts of `wanted` are allowed, on its port or else on some port.
    pub fn covers(&self, wanted: &Rule) -> bool {
        match (wanted.only_host(), wanted.port) {
            (Some(host), Some(port)) => self.judge(&host, port).is_ok(),
            (Some(host), None) => self.judge_lookup(&host).is_ok(),
            (None, _) => self.allow.iter().any(|(rule, _)| rule.includes(wanted)),
        }
    }

    /// Whether any rule does.
    pub fn inspects(&self) -> bool {
        self.allow.iter().any(|(_, inspects)| *inspects)
    }

    pub(crate) fn judge(&self, host: &Host, port: u16) -> Result<Permit, Failure> {
        let address = match host {
            Host::Name(name) => self.hosts.get(name).copied(),
            Host::Address(address) => Some(*address),
        };
        let permit = self.judge_granted(host, address, port)?;
        let is_kept_by_name = self.narrowing.judge(host, address, port)?;
        Ok(Permit { is_for_one_name: permit.is_for_one_name || is_kept_by_name, ..permit })
    }

    /// Without the narrowing.
    fn judge_granted(&self, host: &Host, address: Option<IpAddr>, port: u16) -> Result<Permit, Failure> {
        let opens = |rule: &Rule| !matches!(host, Host::Address(address) if !rule.can_open(*address));
        let allowing =
            || self.allow.iter().filter(|(rule, _)| rule.matches(host, address, port) && opens(rule));
        let best = allowing().map(|(rule, _)| rule).max_by_key(|rule| rule.specificity());
        let beats = |deny: &&Rule| best.is_none_or(|best| deny.specificity() >= best.specificity());
        if let Some(deny) = self.deny.iter().filter(beats).find(|deny| deny.matches(host, address, port)) {
            return Err(Failure::Denied(deny.to_string()));
        }
        let best = best.ok_or_else(|| Failure::NotAllowed(host.with_port(port)))?;
        let inspects = allowing().any(|(_, inspects)| *inspects);
        Ok(Permit { address, inspects, is_for_one_name: inspects || best.is_for_names() })
    }

    /// A name may be looked up if it is allowed on any port.
    pub(crate) fn judge_lookup(&self, host: &Host) -> Result<(), Failure> {
        // No rule can name port 0, so it stands for all the ports that none names.
        let rules = self.allow.iter().map(|(rule, _)| rule).chain(&self.narrowing.except);
        let mut ports = rules.map(|rule| rule.port.unwrap_or(0));
        match self.judge(host, 0) {
            _ if ports.any(|port| self.judge(host, port).is_ok()) => Ok(()),
            Err(Failure::NotAllowed(_)) => Err(Failure::NoPortAllowed(host.to_string())),
            verdict => verdict.map(drop),
        }
    }

    /// For an address that a resolver has given.
    pub(crate) fn judge_resolved(&self, name: &Host, address: IpAddr, port: u16) -> Result<(), Failure> {
        let address = address.to_canonical();
        self.narrowing.judge(name, Some(address), port)?;
        match is_public(address) || self.judge_granted(&Host::Address(address), Some(address), port).is_ok() {
            true => Ok(()),
            false => Err(Failure::NotPublic(address, name.to_string())),
        }
    }

    /// For the name that a connection to `host` asks the server for, in TLS or in HTTP.
    pub(crate) fn accepts_claim(&self, host: &Host, port: u16, permit: Permit, claim: &str) -> bool {
        match Host::parse(claim) {
            Some(claim) if claim == *host => true,
            _ if permit.is_for_one_name => false,
            claim => !claim.is_some_and(|claim| matches!(self.judge(&claim, port), Err(Failure::Denied(_)))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOT_PUBLIC: &str = "127.0.0.1 0.0.0.0 10.1.2.3 172.31.0.1 192.168.1.1 100.100.100.200 169.254.169.254 \
        168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 ::ffff:169.254.169.254 \
        64:ff9b::a9fe:a9fe 2002:7f00:1:: ::127.0.0.1";

    fn policy(allow: &str, deny: &str) -> Policy {
        let mut policy = Policy::default();
        allow.split_whitespace().for_each(|rule| policy.allow(Rule::allowing(rule).unwrap(), false));
        deny.split_whitespace().for_each(|rule| policy.deny(Rule::denying(rule).unwrap()));
        policy
    }

    fn host(text: &str) -> Host {
        Host::parse(text).unwrap()
    }

    #[test]
    fn the_most_specific_rule_wins_and_a_tie_goes_to_deny() {
        for (allow, deny, name, port, is_allowed) in [
            ("", "", "a.example", 443, false),
            ("a.example:443", "*", "A.Example.", 443, true),
            ("a.example:443", "", "a.example", 80, false),
            ("a.example:443", "", "b.a.example", 443, false),
            ("*.a.example:443", "", "c.b.a.example", 443, true),
            ("*.a.example:443", "", "a.example", 443, false),
            ("*.a.example:443", "", "notla.example", 443, false),
            ("bücher.example:*", "", "xn--bcher-kva.example", 1, true),
            ("*.example:443", "a.example", "a.example", 443, false),
            ("*.example:443", "*.a.example", "b.a.example", 443, false),
            ("b.a.example:443", "*.a.example", "b.a.example", 443, true),
            ("a.example:443", "a.example:443", "a.example", 443, false),
            ("*", "* *:25", "a.example", 25, false),
            ("*", "* *:25", "8.8.8.8", 26, true),
            ("8.8.8.0/24:53", "8.8.8.8", "0x8.8.8.8", 53, false),
            ("8.8.8.0/24:53", "8.8.8.8", "::ffff:8.8.8.9", 53, true),
            ("0.0.0.0/0:443", "", "a.example", 443, false),
            ("[2606:4700::/32]:443", "", "2606:4700::1", 443, true),
        ] {
            let verdict = policy(allow, deny).judge(&host(name), port);
            assert_eq!(verdict.is_ok(), is_allowed, "{name}:{port} under {allow:?} less {deny:?}");
        }
    }

    #[test]
    fn what_is_not_public_takes_a_rule_of_its_own() {
        let (open, name) = (policy("* 0.0.0.0/0:* [::/0]:* a.example:80", ""), host("a.example"));
        for text in NOT_PUBLIC.split(' ') {
            let address = text.parse().unwrap();
            assert!(
                open.judge(&host(text), 80).is_err() && open.judge_resolved(&name, address, 80).is_err(),
                "{text}"
            );
            let granted = policy(&host(text).with_port(80), "");
            assert!(granted.judge_resolved(&name, address, 80).is_ok(), "{text}");
            assert!(granted.judge_resolved(&name, address, 81).is_err(), "{text}");
        }
        open.judge_resolved(&name, "93.184.216.34".parse().unwrap(), 80).unwrap();
    }

    #[test]
    fn an_added_host_is_matched_by_its_address_but_is_not_allowed_by_being_added() {
        let judge = |allow| {
            let mut policy = policy(allow, "");
            policy.add_host("DB.", "10.0.0.5".parse().unwrap()).unwrap();
            policy.judge(&host("db"), 5432).ok().and_then(|permit| permit.address)
        };
        assert_eq!([judge("db:5432"), judge("10.0.0.0/8:5432")], [Some([10, 0, 0, 5].into()); 2]);
        assert_eq!(judge(""), None);
    }

    #[test]
    fn a_name_is_looked_up_only_if_some_port_of_it_is_open() {
        let policy = policy("a.example:22 *.b.example:*", "c.b.example:443 d.b.example");
        let verdicts = ["a.example", "c.b.example", "d.b.example", "x.a.example"]
            .map(|name| policy.judge_lookup(&host(name)).is_ok());
        assert_eq!(verdicts, [true, true, false, false]);
    }

    #[test]
    fn a_narrowing_takes_away_and_never_adds() {
        let narrowed = |allow, deny: &str, except: &str| {
            let rules =
                |text: &str| text.split_whitespace().map(|rule| Rule::denying(rule).unwrap()).collect();
            let mut policy = policy(allow, "");
            policy.narrow(Narrowing { deny: rules(deny), except: rules(except) });
            policy
        };
        let some = narrowed("*.example:443", "*", "a.example other.test 169.254.169.254");
        let verdicts = [("a.example", 443), ("a.example", 80), ("b.example", 443), ("other.test", 443)];
        assert_eq!(
            verdicts.map(|(name, port)| some.judge(&host(name), port).is_ok()),
            [true, false, false, false]
        );
        assert!(
            some.judge(&host("169.254.169.254"), 443).is_err()
                && some.judge_lookup(&host("b.example")).is_err()
        );

        let most = narrowed("*", "8.8.0.0/16", "8.8.4.4 b.example");
        let resolved =
            |name, address: &str| most.judge_resolved(&host(name), address.parse().unwrap(), 443).is_ok();
        assert!(resolved("a.example", "8.8.4.4") && resolved("b.example", "8.8.8.8"));
        assert!(!resolved("a.example", "8.8.8.8") && most.judge(&host("8.8.8.8"), 443).is_err());

        let one = narrowed("*", "*", "a.example");
        assert!(one.judge(&host("a.example"), 443).unwrap().is_for_one_name);
    }

    #[test]
    fn a_wish_is_covered_only_if_all_its_hosts_are_allowed() {
        for (allow, covered, not) in [
            (
                "*.a.example:443",
                "b.a.example *.a.example *.b.a.example c.a.example:443",
                "* *.example a.example b.a.example:80",
            ),
            ("*", "* *.example 8.8.8.8 8.8.0.0/16", "10.0.0.0/8 169.254.169.254"),
            ("10.0.0.0/8:22", "10.1.0.0/16 10.0.0.1", "* 0.0.0.0/1 10.1.0.0/16:23 a.example"),
        ] {
            let covers = |wanted| policy(allow, "").covers(&Rule::denying(wanted).unwrap());
            assert!(covered.split(' ').all(covers) && !not.split(' ').any(covers), "{allow}");
        }
    }

    #[test]
    fn a_connection_cannot_ask_its_server_for_another_name() {
        let policy = policy("* a.example:443", "bad.example");
        let accepts =
            |to, claim| policy.accepts_claim(&host(to), 443, policy.judge(&host(to), 443).unwrap(), claim);
        assert!(accepts("a.example", "A.EXAMPLE.") && accepts("8.8.8.8", "dns.example"));
        assert!(
            !accepts("a.example", "b.example")
                && !accepts("a.example", "")
                && !accepts("8.8.8.8", "bad.example")
        );
    }
}
