//! The templates that ship with thawbox. Each is a built-in image, some files from `templates/`, and what it has running.

use std::collections::BTreeMap;

use thawbox_api::config::for_snapshot;
use thawbox_api::{Config, Error};
use thawbox_client::snapshots::Visibility;
use thawbox_protocol::text::printable;
use thawbox_rootfs::Variant;
use thawbox_store::Digest;
use thawbox_supervisor::Node;
use thawbox_vmm_client::spawn_blocking;

use crate::recipe::{Action, CommandLine, Copy, Origin, Run, Sources, Stage, Step};
use crate::word::Word;
use crate::{Base, Build, Line, Place, Recipe, code_interpreter, invalid};

/// The recipe of a template that is built on first use.
pub struct BuiltIn {
    /// The name under which it is published.
    pub name: &'static str,
    image: &'static Variant,
    /// Where its files go.
    folder: &'static str,
    /// Their names and contents.
    files: &'static [(&'static str, &'static str)],
    /// A command line that root then runs.
    prepare: Option<&'static str>,
    /// A variable's name and value. Templates that are built on it inherit that.
    variable: Option<(&'static str, &'static str)>,
    start: &'static str,
    ready: &'static str,
}

macro_rules! files {
    ($folder:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../templates/", $folder, "/", $name)))),*]
    };
}

const CODE_INTERPRETER: BuiltIn = BuiltIn {
    name: code_interpreter::NAME,
    image: &thawbox_rootfs::CODE_INTERPRETER,
    folder: "/opt/code-interpreter/",
    files: files! {
        "code-interpreter":
        "bash_kernel.py", "chart_axis.py", "charts.py", "contexts.py", "events.py", "guest_agent.py",
        "import_hooks.py", "javascript_commands.cjs", "javascript_imports.cjs", "javascript_kernel.cjs",
        "javascript_kernel.py", "kernel.py", "piped_kernel.py", "python_kernel.py", "python_kernel_main.py",
        "randomness.py", "rich_results.py", "routes.py", "server.py", "warm_up.py"
    },
    prepare: None,
    variable: None,
    start: "exec python3 /opt/code-interpreter/server.py",
    ready: "curl -sf http://127.0.0.1:49999/health",
};

const DOCKER: BuiltIn = BuiltIn {
    name: "docker",
    image: &thawbox_rootfs::DOCKER,
    folder: "/",
    files: &[],
    prepare: Some("usermod --append --groups docker user"),
    variable: None,
    start: "exec sudo dockerd",
    ready: "curl -sf --unix-socket /run/docker.sock http://localhost/_ping",
};

/// Has Chromium running.
pub const BROWSER: BuiltIn = BuiltIn {
    name: "browser",
    image: &thawbox_rootfs::GRAPHICAL,
    folder: "/opt/browser/",
    files: files! { "browser": "browser.py", "devtools.py", "page.py", "start" },
    prepare: Some("ln -s /opt/browser/browser.py /usr/local/bin/browser"),
    variable: Some(("BROWSER_CDP_URL", "http://127.0.0.1:9222")),
    start: "exec /opt/browser/start",
    ready: "curl -sf $BROWSER_CDP_URL/json/version && browser show --png",
};

const DESKTOP: BuiltIn = BuiltIn {
    name: "desktop",
    image: &thawbox_rootfs::GRAPHICAL,
    folder: "/opt/desktop/",
    files: files! { "desktop": "Xvfb", "prepare", "start", "startxfce4", "websockify" },
    prepare: Some("/opt/desktop/prepare"),
    variable: Some(("DISPLAY", ":50")),
    start: "exec /opt/desktop/start",
    ready: "for part in xfdesktop xfce4-panel; do xdotool search --onlyvisible --class $part || exit; done",
};

impl BuiltIn {
    /// All of them.
    pub const ALL: [&Self; 4] = [&BROWSER, &CODE_INTERPRETER, &DESKTOP, &DOCKER];

    /// The one with this name, if any.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::ALL.into_iter().find(|template| template.name == name)
    }

    /// Whether the snapshot `name` is this template, or has its variable because it is built on this one.
    pub fn is_base_of(&self, node: &Node, name: &str) -> bool {
        let is_own = |setting: &String| setting.split('=').next() == self.variable.map(|(name, _)| name);
        match node.snapshots().load(name) {
            Ok(record) => record.meta.settings.env.iter().any(is_own),
            Err(_) => name == self.name,
        }
    }

    /// Builds the template unless a snapshot has its name. Of several processes that ask at once, one does.
    pub async fn provide(&self, node: &Node, like: &Config) -> Result<(), Error> {
        let name = self.name;
        let is_missing = || matches!(node.snapshots().load(name), Err(Error::NotFound(..)));
        if !is_missing() {
            return Ok(());
        }
        // Only one caller in a process takes a thread to wait for the other processes.
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let _turn = TURN.lock().await;
        let Node { cache, progress, .. } = node.clone();
        let key = Digest::of(node.home.path().as_os_str().as_encoded_bytes());
        let _lock = spawn_blocking(move || cache.lock(name, &key, &*progress)).await?;
        if is_missing() { Box::pin(self.build(node, like)).await } else { Ok(()) }
    }

    /// Builds and publishes the template, in the place of an earlier build of it. Of `like`, only the machine's size
    /// and kind count.
    pub async fn build(&self, node: &Node, like: &Config) -> Result<(), Error> {
        let name = self.name;
        let earlier = node.snapshots().load(name).ok().map(|record| record.meta);
        if earlier.as_ref().is_some_and(|meta| !meta.is_published || meta.image != self.image.name) {
            return Err(invalid(format!(
                "a snapshot of yours is named {name:?}: remove it first, with `thawbox snapshot rm {name}`"
            )));
        }
        let mut config = Config::default();
        config.cpus = like.cpus;
        config.cpu_baseline = like.cpu_baseline;
        config.memory = like.memory;
        config.disk = like.disk;
        config.accel = like.accel;
        config.jail = like.jail;
        config.boot_timeout = like.boot_timeout;
        let log = |_, line: Line| {
            let (Line::Step(text) | Line::Note(text) | Line::Output(text)) = line;
            (node.progress)(&format!("building {name}: {}", printable(text)));
        };
        let bases = BTreeMap::from([(name.into(), Base::BuiltIn(self.image))]);
        let template = Build::new(self.recipe(), bases, config.clone()).run(node, &log).await?;
        template.store(node, &[name.into()], true, Visibility::Published).await?;
        if name == code_interpreter::NAME {
            config.tenant = like.tenant.clone();
            code_interpreter::rehearse(node, node.resolve(&for_snapshot(config, name))?).await?;
        }
        Ok(())
    }

    fn recipe(&self) -> Recipe {
        let step = |text, action| Step { place: Place::Base, text, is_forced: false, action };
        let files = self.files.iter().map(|(name, content)| ((*name).into(), Word::literal(content)));
        let copy = Copy {
            sources: Sources::Inline(files.collect()),
            destination: Word::literal(self.folder),
            owner: None,
            mode: Some(Word::literal("755")),
        };
        let copy =
            (!self.files.is_empty()).then(|| step(format!("COPY {}", self.folder), Action::Copy(copy)));
        let run = self.prepare.map(|line| {
            let run = Run::plain(CommandLine::Shell(line.into()), Some("root".into()));
            step(format!("RUN {line}"), Action::Run(run))
        });
        let env = self.variable.map(|(name, value)| {
            step(format!("ENV {name}={value}"), Action::Env(vec![(name.into(), Word::literal(value))]))
        });
        let steps = [copy, run, env].into_iter().flatten().collect();
        Recipe {
            stages: vec![Stage { from: Origin::Name(self.name.into()), place: Place::Base, steps }],
            start: Some(self.start.into()),
            ready: Some(self.ready.into()),
            ..Recipe::default()
        }
    }
}
