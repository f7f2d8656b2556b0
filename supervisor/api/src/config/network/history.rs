//! Under which of a server's settings a sandbox was given each of its own rules.
//!
//! That tells a destination which the operator has since taken out of the settings from one that was opened for this
//! sandbox alone.

use serde::{Deserialize, Serialize};
use thawbox_egress::{Ceiling, Policy, Rule};

use super::{Allow, Egress, Network, Secret, policy};
use crate::{Config, Error};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// What the sandbox would have without rules of its own.
    settings: Rules,
    grants: Vec<Grant>,
}

/// The destinations of secrets are among those that it allows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Rules {
    allow: Vec<Allow>,
    deny: Vec<String>,
}

/// Rules that allow, and the settings when they were given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Grant {
    allow: Vec<Allow>,
    settings: Rules,
}

impl Rules {
    fn of(egress: &Egress, secrets: &[Secret]) -> Self {
        let destinations = secrets.iter().flat_map(Secret::rules).map(|rule| Allow::new(rule, true));
        Self { allow: egress.allow.iter().cloned().chain(destinations).collect(), deny: egress.deny.clone() }
    }
}

impl History {
    /// `None` while all the sandbox's rules were given under the current settings.
    pub(super) fn ceiling(&self, network: &Network) -> Result<Option<Ceiling>, Error> {
        if self.grants.iter().all(|grant| grant.settings == self.settings) {
            return Ok(None);
        }
        let policy_of = |allow: &[Allow], deny: &[String]| -> Result<Policy, Error> {
            let egress = Egress { allow: allow.into(), deny: deny.into(), narrow: None };
            policy(&Network { egress, hosts: network.hosts.clone(), ..Network::default() }, &[])
        };
        let mut ceiling = Ceiling::new(policy_of(&self.settings.allow, &self.settings.deny)?);
        for Grant { allow, settings } in &self.grants {
            let denied = self.settings.deny.iter().filter(|rule| !settings.deny.contains(rule));
            let denied = denied.map(|rule| Rule::denying(rule)).collect::<Result<_, _>>()?;
            ceiling.except(policy_of(allow, &[])?, policy_of(&settings.allow, &settings.deny)?, denied);
        }
        Ok(Some(ceiling))
    }
}

impl Network {
    /// With no history, all its rules count as those of the settings, so none is an exception.
    fn history(&self, secrets: &[Secret]) -> History {
        self.history.clone().unwrap_or_else(|| {
            let settings = Rules::of(&self.egress, secrets);
            History { grants: vec![Grant { allow: Vec::new(), settings: settings.clone() }], settings }
        })
    }
}

/// With `egress` as its own rules. If they only add to those that it has, only the additions are new.
pub fn with_own_rules(network: &Network, egress: Egress, secrets: &[Secret]) -> Network {
    let History { settings, mut grants } = network.history(secrets);
    let added = egress.allow.strip_prefix(&network.egress.allow[..]);
    let allow = match added.filter(|_| egress.deny.starts_with(&network.egress.deny)) {
        Some(added) => added.to_vec(),
        None => {
            grants.clear();
            Rules::of(&egress, secrets).allow
        }
    };
    match grants.last_mut().filter(|last| last.settings == settings) {
        Some(last) => last.allow.extend(allow),
        None => grants.push(Grant { allow, settings: settings.clone() }),
    }
    Network { egress, history: Some(History { settings, grants }), ..network.clone() }
}

/// These settings of a server, for a sandbox that has had the `old` ones with rules of its own. Its rules stay, less
/// what the settings have taken away since, and no new secret opens a way past them.
pub fn keeping_rules_of(mut config: Config, old: &Config) -> Config {
    let settings = Rules::of(&config.network.egress, &config.secrets);
    let narrow = config.network.egress.narrow.take();
    config.network.history = Some(History { settings, ..old.network.history(&old.secrets) });
    config.network.egress = Egress { narrow: None, ..old.network.egress.clone() };
    config.secrets.retain(|secret| old.secrets.contains(secret));
    // A rule for one host that has been withdrawn is no longer listed. Invalid rules fail the start later.
    let unlimited = Network { history: None, ..config.network.clone() };
    if let (Ok(before), Ok(after)) = (policy(&unlimited, &[]), policy(&config.network, &[])) {
        let is_withdrawn = |rule: Rule| before.covers(&rule) && !after.covers(&rule);
        config.network.egress.allow.retain(|allow| !Rule::allowing(&allow.host).is_ok_and(is_withdrawn));
    }
    config.network.egress.narrow = narrow;
    config
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a rule that allows, `!RULE` one that denies, or a secret.
    fn settings(words: &str) -> Config {
        let mut config = Config::default();
        for word in words.split_whitespace() {
            match word.strip_prefix('!') {
                Some(rule) => config.network.egress.deny.push(rule.into()),
                None if word.contains('@') => config.secrets.push(word.parse().unwrap()),
                None => config.network.egress.allow.push(Allow::new(format!("{word}:443"), false)),
            }
        }
        config
    }

    /// The steps are the first settings, and then `serve`, `add` or `replace` with rules.
    fn reachable(story: &str) -> String {
        let mut steps = story.split(", ");
        let mut config = settings(steps.next().unwrap());
        for step in steps {
            let (verb, words) = step.split_once(' ').unwrap_or((step, ""));
            let given = settings(words);
            let old = config.network.egress.clone();
            match verb {
                "serve" => config = keeping_rules_of(given, &config),
                "add" => {
                    config.network =
                        with_own_rules(&config.network, old.and(given.network.egress), &config.secrets)
                }
                _ => config.network = with_own_rules(&config.network, given.network.egress, &config.secrets),
            }
            config = serde_json::from_str::<Config>(&serde_json::to_string(&config).unwrap()).unwrap();
        }
        let policy = policy(&config.network, &config.secrets).unwrap();
        let is_open = |name: &&str| policy.covers(&Rule::denying(name).unwrap());
        Vec::from_iter(["a.x", "b.x", "c.y"].into_iter().filter(is_open)).join(" ")
    }

    #[test]
    fn what_the_settings_take_away_is_taken_from_a_sandbox_with_rules_of_its_own() {
        for (story, expected) in [
            ("a.x b.x, add !c.y, serve b.x", "b.x"),
            ("*.x, add !c.y, serve *.x !a.x", "b.x"),
            ("*, add !c.y, serve a.x c.y", "a.x"),
            ("*.x, replace a.x, serve b.x", ""),
            ("a.x, add c.y, serve a.x !*.y", "a.x"),
            ("a.x, add *, serve b.x", "b.x c.y"),
            ("KEY@a.x b.x, add !c.y, serve b.x", "b.x"),
            ("*.x, add !c.y, serve, add !b.x, serve", ""),
            // The first release kept no history.
            ("a.x c.y, serve a.x b.x", "a.x"),
        ] {
            assert_eq!(reachable(story), expected, "{story}");
        }
    }

    #[test]
    fn the_fixture_of_a_history_is_read() {
        let network = r#"{
            "egress": { "allow": ["*:443"] },
            "history": {
                "settings": { "allow": [], "deny": [] },
                "grants": [{ "allow": ["*:443"], "settings": { "allow": ["*.x:443"], "deny": ["b.x"] } }]
            }
        }"#;
        let policy = policy(&serde_json::from_str(network).unwrap(), &[]).unwrap();
        assert_eq!(["a.x", "b.x"].map(|name| policy.covers(&Rule::denying(name).unwrap())), [false, true]);
    }

    #[test]
    fn what_was_opened_or_closed_for_one_sandbox_stays_so() {
        for (story, expected) in [
            ("a.x, add c.y, serve a.x", "a.x c.y"),
            ("a.x, add c.y, serve b.x !*", "c.y"),
            ("*.x !a.x, replace *.x, serve *.x !a.x c.y", "a.x b.x"),
            ("a.x, replace, serve * KEY@b.x", ""),
            ("*.x, add !c.y, serve, add a.x, serve", "a.x"),
            ("a.x, add !c.y, serve, replace a.x !c.y", "a.x"),
        ] {
            assert_eq!(reachable(story), expected, "{story}");
        }
    }
}
