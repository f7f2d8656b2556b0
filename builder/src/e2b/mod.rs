//! Turns the steps of E2B's template API into a recipe, with what E2B adds to an image unasked.

use serde_json::json;
use thawbox_api::Config;
use thawbox_store::Digest;

use crate::recipe::{Action, CommandLine, Copy, Origin, Run, Sources, Stage, Step};
use crate::word::Word;
use crate::{Failure, Place, Recipe, invalid, owned};

const USER: &str = "user";
const MAX_STEPS: usize = 512;
/// Only folders are opened, since changing a file's mode would copy it to the disk.
const FINISH: &str = "mkdir -p /code /home/user /usr/local && find /code /usr/local -type d ! -perm 777 -exec chmod 777 {} + &&
find /home/user ! -user user -exec chown -h user {} +";

/// A step as a client sends it.
pub struct ApiStep {
    /// Such as `RUN`.
    pub kind: String,
    /// What they mean depends on the kind.
    pub arguments: Vec<String>,
    /// Whether the cache is not used from here on.
    pub is_forced: bool,
    /// For a `COPY`: the name of its upload.
    pub files: Option<String>,
}

/// The recipe for these steps on the image or the template `base`. A template keeps its user and its folder.
pub fn recipe(base: &str, is_template: bool, steps: &[ApiStep], config: &Config) -> Result<Recipe, Failure> {
    if steps.len() > MAX_STEPS {
        return Err(Failure::new(
            Place::Base,
            invalid(format!("a template can have at most {MAX_STEPS} steps")),
        ));
    }
    let own = |place, text: &str, action| Step { place, text: text.into(), is_forced: false, action };
    let as_root = |script: &str| {
        Action::Run(Run::plain(CommandLine::Exec(owned(&["/bin/sh", "-c", script])), Some("0".into())))
    };
    // What it can install depends on the network rules, so they are part of its key in the cache.
    let rules = Digest::of(json!(config.network.egress).to_string().as_bytes());
    let prepare = format!("{}# {rules}", include_str!("prepare.sh"));
    let mut all = vec![
        own(Place::Base, "installing what templates rely on", as_root(&prepare)),
        own(
            Place::Base,
            "adding the account user",
            Action::AddUser { name: USER.into(), is_default: is_template },
        ),
        own(Place::Base, "SHELL /bin/bash -l -c", Action::Shell(owned(&["/bin/bash", "-l", "-c"]))),
    ];
    for (number, step) in (1..).zip(steps) {
        let place = Place::Step(number);
        let action = action_of(step).map_err(|problem| Failure::new(place, invalid(problem)))?;
        let text = format!("{} {}", step.kind, step.arguments.join(" "));
        all.push(Step { is_forced: step.is_forced, ..own(place, text.trim_end(), action) });
    }
    all.push(own(Place::Finalize, "opening /code and /usr/local", as_root(FINISH)));
    let stage = Stage { from: Origin::Name(base.into()), place: Place::Base, steps: all };
    Ok(Recipe {
        stages: vec![stage],
        starts_at_home: true,
        keeps_base_settings: is_template,
        ..Recipe::default()
    })
}

fn action_of(ApiStep { kind, arguments, files, .. }: &ApiStep) -> Result<Action, String> {
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    if arguments.iter().any(|argument| argument.contains('\0')) {
        return Err("an argument holds a NUL".into());
    }
    let given = |index: usize| arguments.get(index).copied().filter(|text| !text.is_empty());
    Ok(match (&*kind.to_uppercase(), &arguments[..]) {
        ("RUN", [command] | [command, _]) => {
            Action::Run(Run::plain(CommandLine::Shell((*command).into()), given(1).map(Into::into)))
        }
        ("ENV" | "ARG", pairs) if pairs.len() % 2 == 0 => {
            let variable = |pair: &[&str]| match pair[0] {
                name if name.is_empty() || name.contains('=') => {
                    Err(format!("{name:?} cannot name a variable"))
                }
                name => match Word::parse_unquoted(pair[1]).unwrap_or_else(|_| Word::literal(pair[1])) {
                    word if word.has_patterns() => {
                        Err(format!("{name:?} edits a variable by a pattern, which is not supported"))
                    }
                    word => Ok((name.into(), word)),
                },
            };
            Action::Env(pairs.chunks(2).map(variable).collect::<Result<_, _>>()?)
        }
        ("WORKDIR", [path]) => Action::Workdir(Word::literal(path)),
        ("USER", [name, ..]) if name.contains(':') || name.parse::<u32>().is_ok() => {
            Action::User(Word::literal(name))
        }
        ("USER", [name, ..]) => Action::AddUser { name: (*name).into(), is_default: false },
        ("COPY" | "ADD", [source, target, ..]) => {
            let fixed = source.split('/').take_while(|segment| !segment.contains(['*', '?', '[', '{']));
            let prefix = Vec::from_iter(["."].into_iter().chain(fixed)).join("/");
            let name = files.clone().ok_or("a COPY needs a filesHash")?;
            Action::Copy(Copy {
                sources: Sources::Upload { name, prefix },
                destination: Word::literal(target),
                owner: given(2).map(Word::literal),
                mode: given(3).map(Word::literal),
            })
        }
        _ => return Err(format!("a step {kind:?} with {} arguments is not supported", arguments.len())),
    })
}
