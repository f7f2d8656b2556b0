//! The rules of a `.dockerignore`.

use std::path::Path;

use glob::Pattern;
use thawbox_copy::{Choice, wildcard};

#[derive(Clone, Default)]
pub struct IgnoreRules(Vec<Rule>);

#[derive(Clone)]
struct Rule {
    /// `None` is `**`.
    segments: Vec<Option<Pattern>>,
    is_exception: bool,
}

impl IgnoreRules {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            let at = |problem: &dyn std::fmt::Display| format!("line {number}: {problem}");
            if line.starts_with('#') {
                continue;
            }
            // A rule that silently matched nothing would let the files that it is meant to keep out be copied.
            if line.contains([char::REPLACEMENT_CHARACTER, '\0']) {
                return Err(at(&"it is not text in UTF-8; save the file in that encoding"));
            }
            let mut segments = Vec::new();
            for segment in line.strip_prefix('!').unwrap_or(line).trim_start().split('/') {
                match segment {
                    "" | "." => {}
                    ".." => drop(segments.pop()),
                    "**" => segments.push(None),
                    _ => {
                        segments.extend(segment.starts_with("**").then_some(None));
                        segments.push(Some(wildcard(segment).map_err(|error| at(&error))?));
                    }
                }
            }
            if matches!(segments.last(), Some(None)) {
                // `a/**` is what is in `a`, and not the folder itself.
                segments.push(Some(wildcard("*").map_err(|error| at(&error))?));
            }
            rules.extend(
                (!segments.is_empty()).then(|| Rule { segments, is_exception: line.starts_with('!') }),
            );
        }
        Ok(Self(rules))
    }

    /// The last rule that matches the path, or a folder above it, decides.
    pub fn choose(&self, path: &Path, is_folder: bool) -> Choice {
        let Self(rules) = self;
        let names = Vec::from_iter(path.iter().map(|name| name.to_string_lossy()));
        let names = Vec::from_iter(names.iter().map(|name| &**name));
        match rules.iter().rposition(|rule| matches(&rule.segments, &names, false)) {
            Some(index) if !rules[index].is_exception => {
                let may_keep = |rule: &Rule| rule.is_exception && matches(&rule.segments, &names, true);
                if is_folder && rules[index..].iter().any(may_keep) {
                    Choice::LookInside
                } else {
                    Choice::Skip
                }
            }
            _ => Choice::Take,
        }
    }
}

/// Whether `segments` match the beginning of `names`. With `or_below`, matching something in it is enough.
fn matches(mut segments: &[Option<Pattern>], mut names: &[&str], or_below: bool) -> bool {
    // Where to go on if the last `**` takes one more name. An earlier one never has to, so the time is not exponential.
    let mut retry = None;
    loop {
        (segments, names) = match (segments, names) {
            ([], _) => return true,
            (_, []) => return or_below,
            ([None, rest @ ..], [_, later @ ..]) => {
                retry = Some((segments, later));
                (rest, names)
            }
            ([Some(pattern), rest @ ..], [name, later @ ..]) if pattern.matches(name) => (rest, later),
            _ => match retry {
                Some(retry) => retry,
                None => return false,
            },
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_mean_what_they_mean_to_docker() {
        let text = "# all\r\n/.env \r\n**/*.pyc\r\n./docs/\r\n! docs/keep.md\r\n*.md\r\nlogs/**\r\n";
        let rules = IgnoreRules::parse(text).unwrap();
        for (path, expected) in [
            (".env", Choice::Skip),
            ("app/.env", Choice::Take),
            ("a.pyc", Choice::Skip),
            ("a/b/c.pyc", Choice::Skip),
            ("docs/", Choice::LookInside),
            ("docs/other/", Choice::Skip),
            ("docs/keep.md", Choice::Take),
            ("README.md", Choice::Skip),
            ("logs/", Choice::Take),
            ("logs/a/b", Choice::Skip),
            ("", Choice::Take),
        ] {
            assert_eq!(rules.choose(path.as_ref(), path.ends_with('/')), expected, "{path}");
        }
        assert!(IgnoreRules::parse("a\n[b").is_err_and(|problem| problem.starts_with("line 2")));
    }

    #[test]
    fn a_rule_with_many_double_stars_is_decided_on_a_deep_path() {
        let rules = IgnoreRules::parse(&("**/a/".repeat(40) + "b")).unwrap();
        let deep = "a/".repeat(100);
        assert_eq!(rules.choose((deep.clone() + "b").as_ref(), false), Choice::Skip);
        assert_eq!(rules.choose((deep + "c").as_ref(), false), Choice::Take);
    }
}
