//! What to build, whichever way it was written down.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use crate::word::Word;

/// The stages of a build. The last one becomes the template.
#[derive(Debug, Default)]
pub struct Recipe {
    /// Each needs only those before it.
    pub(crate) stages: Vec<Stage>,
    /// The `ARG`s before the first `FROM`, and the built-in ones. A stage gets one by declaring it with no value.
    pub(crate) global_arguments: BTreeMap<String, String>,
    /// The values that the user has given, which win over any default.
    pub(crate) given_arguments: BTreeMap<String, String>,
    /// Whether steps run in their user's home until a `WORKDIR`, and not in `/`.
    pub(crate) starts_at_home: bool,
    /// Otherwise only the variables are taken from the base.
    pub(crate) keeps_base_settings: bool,
    /// A command line that the template has running.
    pub start: Option<String>,
    /// A command line that succeeds once the template is ready to be saved.
    pub ready: Option<String>,
}

/// Where in a recipe something is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// A line of a Dockerfile.
    Line(usize),
    /// A step of E2B's, from 1.
    Step(usize),
    /// What comes before the steps.
    Base,
    /// What comes after them.
    Finalize,
}

#[derive(Debug)]
pub struct Stage {
    pub from: Origin,
    pub place: Place,
    pub steps: Vec<Step>,
}

#[derive(Debug, PartialEq)]
pub enum Origin {
    Stage(usize),
    /// An image or a template.
    Name(String),
}

#[derive(Debug)]
pub struct Step {
    pub place: Place,
    /// For the log.
    pub text: String,
    /// Whether the cache is not used from here on.
    pub is_forced: bool,
    pub action: Action,
}

#[derive(Debug)]
pub enum Action {
    Arg(Vec<(String, Option<Word>)>),
    Env(Vec<(String, Word)>),
    Workdir(Word),
    User(Word),
    /// As `User`, and the account is created if it is missing. With `is_default`, a user that is set stays.
    AddUser {
        name: String,
        is_default: bool,
    },
    Shell(Vec<String>),
    Cmd(CommandLine),
    Entrypoint(CommandLine),
    Run(Run),
    Copy(Copy),
    /// It has no meaning in a sandbox.
    Ignored,
}

#[derive(Debug, PartialEq)]
pub enum CommandLine {
    Exec(Vec<String>),
    Shell(String),
    /// A file that starts with `#!`.
    Script(String),
}

#[derive(Debug)]
pub struct Run {
    pub command: CommandLine,
    /// For this step only.
    pub user: Option<String>,
    pub mounts: Vec<Mount>,
    pub has_network: bool,
}

#[derive(Debug)]
pub struct Mount {
    pub kind: MountKind,
    /// By their long names.
    pub options: BTreeMap<String, Word>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MountKind {
    /// Of this stage, or else of the context.
    Bind(Option<usize>),
    Cache,
    Secret,
    Tmpfs,
}

#[derive(Debug)]
pub struct Copy {
    pub sources: Sources,
    pub destination: Word,
    pub owner: Option<Word>,
    pub mode: Option<Word>,
}

#[derive(Debug)]
pub enum Sources {
    /// With `is_add`, archives are unpacked and URLs are downloaded, and checked against `checksum`.
    Context {
        paths: Vec<Word>,
        is_add: bool,
        checksum: Option<Word>,
    },
    Stage(usize, Vec<Word>),
    /// Files that the recipe holds, by name.
    Inline(Vec<(String, Word)>),
    /// The members under `prefix` of the archive that a client has uploaded under `name`.
    Upload {
        name: String,
        prefix: String,
    },
}

impl Recipe {
    /// The images and templates that it needs, each with the first place that names it.
    pub fn bases(&self) -> Vec<(Place, &str)> {
        let needed = self.needed_stages().into_iter().map(|index| &self.stages[index]);
        let name = |stage| match stage {
            &Stage { from: Origin::Name(ref name), place, .. } => Some((place, name.as_str())),
            _ => None,
        };
        needed.filter_map(name).collect()
    }

    /// The last stage and all that it builds on, in order.
    pub(crate) fn needed_stages(&self) -> Vec<usize> {
        let mut is_needed = vec![false; self.stages.len()];
        for (index, stage) in self.stages.iter().enumerate().rev() {
            if is_needed[index] || index + 1 == self.stages.len() {
                for needed in stage.inputs().into_iter().chain([index]) {
                    is_needed[needed] = true;
                }
            }
        }
        (0..is_needed.len()).filter(|index| is_needed[*index]).collect()
    }
}

impl Stage {
    /// The stages that it builds on, copies from or mounts.
    pub fn inputs(&self) -> Vec<usize> {
        let mut inputs = Vec::new();
        if let Origin::Stage(index) = self.from {
            inputs.push(index);
        }
        for step in &self.steps {
            match &step.action {
                Action::Copy(Copy { sources: Sources::Stage(index, _), .. }) => inputs.push(*index),
                Action::Run(run) => inputs.extend(run.mounts.iter().filter_map(Mount::stage)),
                _ => {}
            }
        }
        inputs
    }
}

impl Mount {
    fn stage(&self) -> Option<usize> {
        if let MountKind::Bind(stage) = self.kind { stage } else { None }
    }
}

impl Run {
    pub fn plain(command: CommandLine, user: Option<String>) -> Self {
        Self { command, user, mounts: Vec::new(), has_network: true }
    }
}

impl Display for Place {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Line(number) => write!(output, "line {number}"),
            Self::Step(number) => write!(output, "step {number}"),
            Self::Base => write!(output, "the base"),
            Self::Finalize => write!(output, "the template's start"),
        }
    }
}
