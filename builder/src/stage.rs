//! The steps of one stage. A VM is booted only for the first step that is not in the cache.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use thawbox_api::Error;
use thawbox_client::Client;
use thawbox_client::snapshots::{Contents, HeldSnapshot};
use thawbox_rootfs::ImageConfig;
use thawbox_state::SnapshotRecord;
use thawbox_store::Digest;

use crate::build::Shared;
use crate::machine::Machine;
use crate::recipe::{Action, CommandLine, Step};
use crate::word::Word;
use crate::{Failure, Line, Place, copy, invalid, owned, run};

/// What `$PATH` stands for in an image that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_VARIABLES: usize = 2048;
/// The most that all the variables of a build may expand to, together.
const MAX_EXPANDED: usize = 16 << 20;

/// A stage as far as it has been built.
#[derive(Clone)]
pub struct Built {
    /// Its own settings are empty, so that a step's command has only what the step gives it. Its config has the
    /// variables of the sandbox that its base was saved from, which publishing drops.
    pub disk: SnapshotRecord,
    pub settings: ImageConfig,
    pub shell: Vec<String>,
    /// The `ARG`s that have values.
    pub arguments: BTreeMap<String, String>,
}

pub struct StageBuilder<'a> {
    pub build: &'a Shared<'a>,
    pub earlier: &'a BTreeMap<usize, Built>,
    pub state: Built,
    /// Of the current step.
    pub place: Place,
    uses_cache: bool,
    has_own_cmd: bool,
    /// Its disk is that of `state`, until a step changes it.
    machine: Option<Machine>,
}

impl Built {
    pub fn new(mut disk: SnapshotRecord) -> Self {
        let settings = std::mem::take(&mut disk.meta.settings);
        Self { disk, settings, shell: owned(&["/bin/sh", "-c"]), arguments: BTreeMap::new() }
    }

    /// Identifies its files in a cache key.
    pub fn identity(&self) -> Value {
        let manifest = &self.disk.manifest;
        json!([manifest.size.disk, Vec::from_iter(manifest.files().map(Digest::to_string))])
    }
}

impl<'a> StageBuilder<'a> {
    pub fn new(build: &'a Shared<'a>, earlier: &'a BTreeMap<usize, Built>, state: Built) -> Self {
        let uses_cache = build.uses_cache;
        Self { build, earlier, state, place: Place::Base, uses_cache, has_own_cmd: false, machine: None }
    }

    pub async fn run(mut self, steps: &[Step]) -> Result<Built, Failure> {
        for step in steps {
            self.place = step.place;
            self.uses_cache &= !step.is_forced;
            (self.build.log)(step.place, Line::Step(&step.text));
            match &step.action {
                Action::Run(run) => run::run(&mut self, run).await?,
                action => self.apply(action).await.map_err(|cause| Failure::new(step.place, cause))?,
            }
        }
        self.finish().await
    }

    pub async fn finish(self) -> Result<Built, Failure> {
        if let Some(machine) = self.machine {
            machine.stop().await.map_err(|cause| Failure::new(self.place, cause))?;
        }
        Ok(self.state)
    }

    async fn apply(&mut self, action: &Action) -> Result<(), Error> {
        match action {
            Action::Arg(arguments) => {
                let recipe = self.build.recipe;
                for (name, default) in arguments {
                    let value = match (recipe.given_arguments.get(name), default) {
                        (Some(given), _) => Some(given.clone()),
                        (None, Some(default)) => Some(self.expand(default)?),
                        (None, None) => recipe.global_arguments.get(name).cloned(),
                    };
                    self.state.arguments.extend(value.map(|value| (name.clone(), value)));
                }
            }
            Action::Env(variables) => {
                // All values are expanded before any is set.
                let values =
                    variables.iter().map(|(_, value)| self.expand(value)).collect::<Result<Vec<_>, _>>()?;
                for ((name, _), value) in variables.iter().zip(values) {
                    let env = &mut self.state.settings.env;
                    env.retain(|setting| setting.split_once('=').is_none_or(|(old, _)| old != name));
                    env.push(format!("{name}={value}"));
                    if env.len() > MAX_VARIABLES {
                        return Err(invalid(format!(
                            "a template can have at most {MAX_VARIABLES} variables"
                        )));
                    }
                    // A sandbox's own variable would win over it.
                    self.state.disk.meta.config.env.remove(name);
                }
            }
            Action::Workdir(path) => {
                let path = self.absolute(&self.expand(path)?);
                self.tool_step(&["create-folder", &path, &self.user(), ""]).await?;
                self.state.settings.workdir = Some(path);
            }
            Action::User(user) => {
                self.state.settings.user = Some(self.expand(user)?).filter(|user| !user.is_empty())
            }
            Action::AddUser { name, is_default } => {
                self.tool_step(&["add-user", name]).await?;
                let user = &mut self.state.settings.user;
                *user = user.take().filter(|_| *is_default).or(Some(name.clone()));
            }
            Action::Shell(argv) => self.state.shell.clone_from(argv),
            Action::Cmd(line) => {
                self.state.settings.cmd = self.argv(line);
                self.has_own_cmd = true;
            }
            Action::Entrypoint(line) => {
                self.state.settings.entrypoint = self.argv(line);
                if !self.has_own_cmd {
                    self.state.settings.cmd.clear();
                }
            }
            Action::Copy(instruction) => copy::copy(self, instruction).await?,
            Action::Ignored => self.note("it has no effect on a sandbox"),
            Action::Run(_) => unreachable!("`run` takes it"),
        }
        Ok(())
    }

    async fn tool_step(&mut self, arguments: &[&str]) -> Result<(), Error> {
        let Some(key) = self.unless_cached(json!(arguments)).await else { return Ok(()) };
        self.machine().await?.tool(arguments).await?;
        self.save(&key).await
    }

    pub fn note(&self, text: &str) {
        (self.build.log)(self.place, Line::Note(text));
    }

    pub fn expand(&self, word: &Word) -> Result<String, Error> {
        let Built { settings, arguments, disk, .. } = &self.state;
        let is_within_limit = |more| self.build.expanded.fetch_add(more, Ordering::Relaxed) <= MAX_EXPANDED;
        let lookup = |name: &str| {
            let set =
                settings.env.iter().rev().find_map(|setting| setting.strip_prefix(name)?.strip_prefix('='));
            let [own, declared] =
                [&disk.meta.config.env, arguments].map(|all| all.get(name).map(String::as_str));
            let value = own.or(set).or(declared).or((name == "PATH").then_some(DEFAULT_PATH));
            value.filter(|value| is_within_limit(value.len())).map(str::to_owned)
        };
        let text = word.expand(&lookup);
        if !is_within_limit(0) {
            return Err(invalid(format!(
                "the build's variables expand to more than {} MiB",
                MAX_EXPANDED >> 20
            )));
        }
        text.map_err(invalid)
    }

    pub fn argv(&self, line: &CommandLine) -> Vec<String> {
        match line {
            CommandLine::Exec(argv) => argv.clone(),
            CommandLine::Shell(text) | CommandLine::Script(text) => {
                self.state.shell.iter().chain([text]).cloned().collect()
            }
        }
    }

    /// Who runs the steps.
    pub fn user(&self) -> String {
        self.state.settings.user.clone().unwrap_or("0".into())
    }

    /// Where they run, unless that is their user's home.
    pub fn folder(&self) -> Option<&str> {
        self.state.settings.workdir.as_deref().or((!self.build.recipe.starts_at_home).then_some("/"))
    }

    /// `path` from the working folder or else from `/`, without `.` and `..`.
    pub fn absolute(&self, path: &str) -> String {
        let mut absolute = PathBuf::from("/");
        for component in Path::new(self.folder().unwrap_or("/")).join(path).components() {
            match component {
                Component::Normal(name) => absolute.push(name),
                Component::ParentDir => drop(absolute.pop()),
                _ => {}
            }
        }
        absolute.to_string_lossy().into_owned()
    }

    /// Takes the result of the step with this `description` from the cache, or else returns its key for [`Self::save`].
    pub async fn unless_cached(&mut self, description: Value) -> Option<Digest> {
        let key = Digest::of(json!([self.state.identity(), description]).to_string().as_bytes());
        let cached = if self.uses_cache { self.build.cached(&key).await } else { None };
        let Some(record) = cached else { return Some(key) };
        self.state.disk.manifest.disk = record.manifest.disk;
        self.machine = None;
        self.note("cached");
        None
    }

    pub async fn machine(&mut self) -> Result<&Machine, Error> {
        let machine = match self.machine.take() {
            Some(machine) => machine,
            None => Machine::boot(&self.build.node, &self.build.config, &self.state.disk, false).await?,
        };
        Ok(self.machine.insert(machine))
    }

    pub fn client(&self) -> Option<&Client> {
        self.machine.as_ref().map(|machine| &machine.client)
    }

    /// The machine that [`Self::machine`] has booted.
    pub fn running(&self) -> &Machine {
        self.machine.as_ref().expect("a step boots it first")
    }

    /// Saves the disk as the result of a step.
    pub async fn save(&mut self, key: &Digest) -> Result<(), Error> {
        let saved = HeldSnapshot::save(&self.running().client, Contents::Disk).await?;
        let before = Vec::from_iter(self.state.disk.manifest.files().copied());
        self.state.disk.manifest.disk.clone_from(&saved.record.manifest.disk);
        self.build.store_step(key, &self.state.disk)?;
        self.build
            .count_saved(self.state.disk.manifest.files().copied().filter(|file| !before.contains(file)))
    }
}
