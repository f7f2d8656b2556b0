//! The instructions and flags that bring files into a step: `COPY`, `ADD` and `--mount`.

use std::collections::BTreeMap;

use thawbox_copy::Mode;

use super::Parser;
use super::lines::{Heredoc, Instruction, json_array};
use crate::copy::check_not_git;
use crate::recipe::{Copy, Mount, MountKind, Sources};
use crate::word::{Word, split};

impl Parser {
    pub(super) fn copy(
        &mut self,
        Instruction { keyword, flags, arguments, heredocs, .. }: &Instruction,
    ) -> Result<Copy, String> {
        let flag =
            |name: &str| flags.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.as_str());
        let words = json_array(arguments);
        let mut words =
            words.unwrap_or_else(|| split(arguments, self.escape).into_iter().map(Into::into).collect());
        let destination = words.pop().filter(|_| !words.is_empty());
        let destination = destination.ok_or_else(|| format!("{keyword} needs a source and a destination"))?;
        let is_add = keyword == "ADD";
        if is_add {
            words.iter().try_for_each(|source| check_not_git(source))?;
        }
        if let Some(mode) = flag("chmod").filter(|mode| !mode.contains(['$', '"', '\''])) {
            mode.parse::<Mode>().map_err(|error| error.to_string())?;
        }
        let option = |name| flag(name).map(|value| self.word(value)).transpose();
        let [owner, mode, checksum] = [option("chown")?, option("chmod")?, option("checksum")?];
        let paths = words.iter().map(|source| self.word(source)).collect::<Result<Vec<_>, _>>();
        let sources = match flag("from") {
            None if heredocs.is_empty() => Sources::Context { paths: paths?, is_add, checksum },
            Some(stage) if heredocs.is_empty() => Sources::Stage(self.source_stage(stage)?, paths?),
            None if words.iter().filter(|word| !word.trim_matches(['<', '-']).is_empty()).count()
                == heredocs.len() =>
            {
                Sources::Inline(heredocs.iter().map(inline_file).collect::<Result<_, _>>()?)
            }
            _ => return Err(format!("one {keyword} cannot have both heredocs and other sources")),
        };
        Ok(Copy { sources, destination: self.word(&destination)?, owner, mode })
    }

    pub(super) fn mount(&mut self, text: &str) -> Result<Mount, String> {
        let mut options = BTreeMap::new();
        for option in text.trim_matches(['"', '\'']).split(',').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, "true"));
            let (name, value) = match &*name.to_lowercase() {
                "dst" | "destination" => ("target".into(), value),
                "src" => ("source".into(), value),
                "rw" | "readwrite" => ("readonly".into(), if value == "true" { "false" } else { "true" }),
                "ro" => ("readonly".into(), value),
                other => (other.to_owned(), value.trim_matches('"')),
            };
            options.insert(name, value);
        }
        let name = options.remove("type").unwrap_or("bind");
        let (kind, known): (_, &[&str]) = match name {
            "bind" => {
                let stage = options.remove("from").map(|stage| self.source_stage(stage)).transpose()?;
                (MountKind::Bind(stage), &["source", "readonly"])
            }
            "cache" => (MountKind::Cache, &["id", "sharing", "readonly", "mode", "uid", "gid"]),
            "secret" => (MountKind::Secret, &["id", "env", "required", "mode", "uid", "gid"]),
            "tmpfs" => (MountKind::Tmpfs, &["size"]),
            other => return Err(format!("RUN --mount=type={other} is not supported")),
        };
        if let Some(option) =
            options.keys().find(|option| *option != "target" && !known.contains(&option.as_str()))
        {
            return Err(format!("a {name} mount's option {option:?} is not supported"));
        }
        let has_default_target = kind == MountKind::Secret && options.contains_key("id");
        if !options.contains_key("target") && !has_default_target {
            return Err(format!("a {name} mount needs a target"));
        }
        let options = options.into_iter().map(|(name, value)| Ok((name, self.word(value)?)));
        Ok(Mount { kind, options: options.collect::<Result<_, String>>()? })
    }
}

fn inline_file(Heredoc { name, expands, content }: &Heredoc) -> Result<(String, Word), String> {
    Ok((name.clone(), if *expands { Word::parse_unquoted(content)? } else { Word::literal(content) }))
}
