//! The folder that a build copies files from, without what its `.dockerignore` leaves out.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use glob::Pattern;
use thawbox_api::Error;
use thawbox_copy::{Choice, Match, PackOptions, wildcard};
use thawbox_store::IoContext;

use crate::{invalid, text_of};

const IGNORE_FILE: &str = ".dockerignore";

/// A build's context.
#[derive(Clone)]
pub struct Context {
    root: PathBuf,
    rules: Vec<Rule>,
}

#[derive(Clone)]
struct Rule {
    /// `None` is `**`.
    segments: Vec<Option<Pattern>>,
    is_exception: bool,
}

impl Context {
    /// The files in `folder`. A file named as `dockerfile` plus `.dockerignore` takes the place of the folder's own.
    pub fn open(folder: &Path, dockerfile: &Path) -> Result<Self, Error> {
        let root = folder.canonicalize().io_context("open the context", folder)?;
        if !root.is_dir() {
            return Err(invalid(format!(
                "the context {folder:?} is not a folder; name a Dockerfile with -f"
            )));
        }
        let mut own = dockerfile.as_os_str().to_owned();
        own.push(IGNORE_FILE);
        let Some(path) =
            [own.into(), root.join(IGNORE_FILE)].into_iter().find(|path: &PathBuf| path.exists())
        else {
            return Ok(Self { root, rules: Vec::new() });
        };
        let bytes = fs::read(&path).io_context("read", &path)?;
        let rules = parse_rules(&text_of(&bytes));
        Ok(Self { root, rules: rules.map_err(|problem| invalid(format!("{path:?}, {problem}")))? })
    }

    pub(crate) fn find(&self, source: &str) -> io::Result<Vec<Match>> {
        thawbox_copy::find(&self.root, source, &|path, file| self.choose(path, file))
    }

    pub(crate) fn pack(
        &self,
        matches: &[Match],
        output: impl Write,
        summary: &mut dyn Write,
    ) -> io::Result<()> {
        let choose = &|path: &Path, file: &Metadata| self.choose(path, file);
        PackOptions { root: &self.root, choose, keeps_owners: false }.pack(matches, output, summary)
    }

    pub(crate) fn path_of(&self, found: &Match) -> PathBuf {
        self.root.join(&found.path)
    }

    fn choose(&self, path: &Path, file: &Metadata) -> Choice {
        choose(&self.rules, path, file.is_dir())
    }
}

fn parse_rules(text: &str) -> Result<Vec<Rule>, String> {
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
        rules.extend((!segments.is_empty()).then(|| Rule { segments, is_exception: line.starts_with('!') }));
    }
    Ok(rules)
}

/// The last rule that matches the path, or a folder above it, decides.
fn choose(rules: &[Rule], path: &Path, is_folder: bool) -> Choice {
    let names = Vec::from_iter(path.iter().map(|name| name.to_string_lossy()));
    let names = Vec::from_iter(names.iter().map(|name| &**name));
    match rules.iter().rposition(|rule| matches(&rule.segments, &names, false)) {
        Some(index) if !rules[index].is_exception => {
            let may_keep = |rule: &Rule| rule.is_exception && matches(&rule.segments, &names, true);
            if is_folder && rules[index..].iter().any(may_keep) { Choice::LookInside } else { Choice::Skip }
        }
        _ => Choice::Take,
    }
}

/// Whether `segments` match the beginning of `names`. With `or_below`, matching something in it is enough.
fn matches(segments: &[Option<Pattern>], names: &[&str], or_below: bool) -> bool {
    match (segments, names) {
        ([], _) => true,
        (_, []) => or_below,
        ([None, rest @ ..], [_, later @ ..]) => {
            matches(rest, names, or_below) || matches(segments, later, or_below)
        }
        ([Some(pattern), rest @ ..], [name, later @ ..]) => {
            pattern.matches(name) && matches(rest, later, or_below)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_mean_what_they_mean_to_docker() {
        let text = "# all\r\n/.env \r\n**/*.pyc\r\n./docs/\r\n! docs/keep.md\r\n*.md\r\nlogs/**\r\n";
        let rules = parse_rules(text).unwrap();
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
            assert_eq!(choose(&rules, path.as_ref(), path.ends_with('/')), expected, "{path}");
        }
        assert!(parse_rules("a\n[b").is_err_and(|problem| problem.starts_with("line 2")));
    }
}
