//! Turns a Dockerfile into a recipe. Whatever cannot be built is refused here, with its line.

mod files;
mod lines;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use lines::{Instruction, json_array};
use thawbox_api::Error;

use crate::recipe::{Action, CommandLine, Origin, Place, Recipe, Run, Stage, Step};
use crate::word::{Word, split};
use crate::{Failure, invalid, text_of};

const MAX_BYTES: usize = 1 << 20;
const PLATFORM: &str = "linux/amd64";

struct Parser {
    recipe: Recipe,
    escape: char,
    /// For each `FROM` so far: its name in lower case, and its index among the recipe's stages once it has ended.
    named: Vec<(Option<String>, usize)>,
    current: Option<(Option<String>, Stage)>,
    place: Place,
}

impl Recipe {
    /// Reads a Dockerfile with these values for its `ARG`s. It builds the stage `target`, or else the last.
    pub fn from_dockerfile(
        file: &[u8],
        arguments: &BTreeMap<String, String>,
        target: Option<&str>,
    ) -> Result<Self, Error> {
        if file.len() > MAX_BYTES {
            return Err(invalid(format!("a Dockerfile can have at most {} MiB", MAX_BYTES >> 20)));
        }
        let at = |line, problem| Error::from(Failure::new(Place::Line(line), invalid(problem)));
        let (instructions, escape) =
            lines::read(&text_of(file)).map_err(|(line, problem)| at(line, problem))?;
        let mut recipe =
            Self { given_arguments: arguments.clone(), keeps_base_settings: true, ..Self::default() };
        for side in ["BUILD", "TARGET"] {
            let values = [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
            recipe
                .global_arguments
                .extend(values.map(|(name, value)| (format!("{side}{name}"), value.into())));
        }
        let mut parser = Parser { recipe, escape, named: Vec::new(), current: None, place: Place::Base };
        for instruction in &instructions {
            parser.place = Place::Line(instruction.line);
            parser.add(instruction).map_err(|problem| at(instruction.line, problem))?;
        }
        parser.end_stage();
        let last = match target {
            Some(name) => parser
                .stage_named(name)
                .ok_or_else(|| invalid(format!("the Dockerfile has no stage {name:?}")))?,
            None => parser.named.last().ok_or_else(|| invalid("the Dockerfile has no FROM"))?.1,
        };
        parser.recipe.stages.truncate(last + 1);
        Ok(parser.recipe)
    }
}

impl Parser {
    fn add(&mut self, instruction: &Instruction) -> Result<(), String> {
        let Instruction { keyword, flags, arguments, .. } = instruction;
        let known_flags: &[&str] = match &**keyword {
            "FROM" => &["platform"],
            "RUN" => &["mount", "network"],
            "COPY" => &["from", "chown", "chmod", "link"],
            "ADD" => &["checksum", "chown", "chmod", "link"],
            "HEALTHCHECK" => &["interval", "timeout", "start-period", "start-interval", "retries"],
            "ARG" | "ENV" | "WORKDIR" | "USER" | "SHELL" | "CMD" | "ENTRYPOINT" => &[],
            "LABEL" | "MAINTAINER" | "EXPOSE" | "VOLUME" | "STOPSIGNAL" => &[],
            "ONBUILD" => return Err("ONBUILD is not supported".into()),
            _ => return Err(format!("{keyword:?} is not an instruction")),
        };
        if let Some((name, _)) = flags.iter().find(|(name, _)| !known_flags.contains(&&**name)) {
            return Err(format!("{keyword} --{name} is not supported"));
        }
        if arguments.is_empty() {
            return Err(format!("{keyword} needs an argument"));
        }
        let action = match &**keyword {
            "FROM" => return self.begin_stage(instruction),
            "ARG" if self.current.is_none() => return self.declare_globals(arguments),
            _ if self.current.is_none() => return Err(format!("{keyword} comes before the first FROM")),
            "ARG" => Action::Arg(self.assignments(arguments)?),
            "ENV" => Action::Env(self.variables(arguments)?),
            "WORKDIR" => Action::Workdir(self.word(arguments)?),
            "USER" => Action::User(self.word(arguments)?),
            "SHELL" => Action::Shell(
                json_array(arguments)
                    .filter(|argv| !argv.is_empty())
                    .ok_or(r#"SHELL needs a list such as ["bash", "-c"]"#)?,
            ),
            "CMD" => Action::Cmd(command_line(arguments)),
            "ENTRYPOINT" => Action::Entrypoint(command_line(arguments)),
            "RUN" => Action::Run(self.run(instruction)?),
            "COPY" | "ADD" => Action::Copy(self.copy(instruction)?),
            _ => Action::Ignored,
        };
        let flags = flags.iter().map(|(name, value)| format!("--{name}={value} "));
        let text =
            format!("{keyword} {}{}", String::from_iter(flags), split(arguments, self.escape).join(" "));
        if let Some((_, stage)) = &mut self.current {
            stage.steps.push(Step { place: self.place, text, is_forced: false, action });
        }
        Ok(())
    }

    fn word(&self, text: &str) -> Result<Word, String> {
        Word::parse(text, self.escape)
    }

    /// With the values of the `ARG`s before the first `FROM`.
    fn expand_globally(&self, word: &Word) -> Result<String, String> {
        word.expand(&|name| self.recipe.global_arguments.get(name).cloned())
    }

    fn declare_globals(&mut self, text: &str) -> Result<(), String> {
        for (name, default) in self.assignments(text)? {
            let value = match self.recipe.given_arguments.get(&name) {
                Some(given) => Some(given.clone()),
                None => default.map(|word| self.expand_globally(&word)).transpose()?,
            };
            self.recipe.global_arguments.extend(value.map(|value| (name, value)));
        }
        Ok(())
    }

    fn begin_stage(&mut self, Instruction { flags, arguments, .. }: &Instruction) -> Result<(), String> {
        self.end_stage();
        for (_, platform) in flags {
            let platform = self.expand_globally(&self.word(platform)?)?;
            if !["", "linux", "amd64", "linux/x86_64"].contains(&&*platform)
                && !platform.starts_with(PLATFORM)
            {
                return Err(format!("the platform {platform:?} is not supported: guests are {PLATFORM}"));
            }
        }
        let (base, name) = match split(arguments, self.escape)[..] {
            [base] => (base, None),
            [base, word, name] if word.eq_ignore_ascii_case("as") => (base, Some(name.to_lowercase())),
            _ => return Err("FROM needs an image, and may have AS and a name".into()),
        };
        if let Some(name) = name.as_ref().filter(|name| self.stage_named(name).is_some()) {
            return Err(format!("an earlier stage is called {name:?} too"));
        }
        let expanded = self.expand_globally(&self.word(base)?)?;
        if expanded.is_empty() || expanded.ends_with([':', '@']) {
            return Err(format!("{base} expands to {expanded:?}: pass the value with --build-arg"));
        }
        let from = self.stage_named(&expanded).map_or(Origin::Name(expanded), Origin::Stage);
        self.current = Some((name, Stage { from, place: self.place, steps: Vec::new() }));
        Ok(())
    }

    fn end_stage(&mut self) {
        if let Some((name, stage)) = self.current.take() {
            self.named.push((name, self.recipe.stages.len()));
            self.recipe.stages.push(stage);
        }
    }

    fn stage_named(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.named.iter().find(|(known, _)| *known == name).map(|(_, index)| *index)
    }

    /// The stage that `--from` names. An image or a template becomes a stage with no steps.
    fn source_stage(&mut self, text: &str) -> Result<usize, String> {
        let name = self.expand_globally(&self.word(text)?)?;
        let is_own = self.current.as_ref().is_some_and(|(own, _)| *own == Some(name.to_lowercase()));
        let earlier = || format!("--from={text} names no earlier stage");
        if let Ok(number) = name.parse::<usize>() {
            return self.named.get(number).map(|(_, index)| *index).ok_or_else(earlier);
        }
        if is_own || name.is_empty() {
            return Err(earlier());
        }
        Ok(self.stage_named(&name).unwrap_or_else(|| {
            self.recipe.stages.push(Stage { from: Origin::Name(name), place: self.place, steps: Vec::new() });
            self.recipe.stages.len() - 1
        }))
    }

    /// Each `NAME=VALUE` or `NAME`.
    fn assignments(&self, text: &str) -> Result<Vec<(String, Option<Word>)>, String> {
        let read = |word: &str| {
            let (name, value) =
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let name = name.trim_matches(['"', '\'']);
            if name.is_empty() || name.contains('$') {
                return Err(format!("{word:?} needs a plain name, with no space before its ="));
            }
            Ok((name.into(), value.map(|value| self.word(value)).transpose()?))
        };
        split(text, self.escape).into_iter().map(read).collect()
    }

    /// The pairs of an `ENV`, which may also be one name and a value with no `=` between them.
    fn variables(&self, text: &str) -> Result<Vec<(String, Word)>, String> {
        if let Some((name, value)) =
            text.split_once(char::is_whitespace).filter(|(name, _)| !name.contains('='))
        {
            return Ok(vec![(name.into(), self.word(value.trim_start())?)]);
        }
        let complete = |(name, value): (String, Option<Word>)| match value {
            Some(value) => Ok((name, value)),
            None => {
                Err(format!("{name:?} has no value: write NAME=VALUE, and quote a value that has spaces"))
            }
        };
        self.assignments(text)?.into_iter().map(complete).collect()
    }

    fn run(&mut self, Instruction { flags, arguments, heredocs, .. }: &Instruction) -> Result<Run, String> {
        let is_bare =
            arguments.starts_with("<<") && split(arguments.trim_start_matches(['<', '-']), '\\').len() == 1;
        let command = match &heredocs[..] {
            [] => command_line(arguments),
            [only] if is_bare && only.content.starts_with("#!") => CommandLine::Script(only.content.clone()),
            [only] if is_bare => CommandLine::Shell(only.content.clone()),
            all => {
                let bodies = all.iter().map(|heredoc| format!("{}{}\n", heredoc.content, heredoc.name));
                CommandLine::Shell(format!("{arguments}\n{}", String::from_iter(bodies)))
            }
        };
        if command == CommandLine::Exec(Vec::new()) {
            return Err("RUN needs a command".into());
        }
        let mut run = Run::plain(command, None);
        for (name, value) in flags {
            match (&**name, &**value) {
                ("mount", _) => run.mounts.push(self.mount(value)?),
                (_, "default") => {}
                (_, "none") => run.has_network = false,
                _ => return Err(format!("RUN --network={value} is not supported: the build's rules apply")),
            }
        }
        Ok(run)
    }
}

fn command_line(text: &str) -> CommandLine {
    json_array(text).map_or_else(|| CommandLine::Shell(text.into()), CommandLine::Exec)
}
