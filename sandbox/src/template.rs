//! Templates: built from a Dockerfile, or saved from a sandbox that was set up by hand.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use thawbox_builder::{Base, Build, BuiltIn, Context, Line, Recipe, start};
use thawbox_client::snapshots::{Contents, HeldSnapshot, Visibility};
use thawbox_protocol::text::printable;
use thawbox_rootfs::{ImageConfig, StartCommand};
use thawbox_store::IoContext;
use thawbox_supervisor::Node;

use crate::{Config, Error, Sandbox};

/// What [`Host::build`](crate::Host::build) builds.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct BuildOptions {
    /// The folder that `COPY` takes files from.
    pub context: PathBuf,
    /// The default is `Dockerfile` in the context.
    pub dockerfile: Option<PathBuf>,
    /// The values of `ARG`s.
    pub arguments: BTreeMap<String, String>,
    /// The stage that becomes the template. The default is the last.
    pub target: Option<String>,
    /// The contents of secret mounts, by id.
    pub secrets: BTreeMap<String, Vec<u8>>,
    /// A command line that the template has running.
    pub start: Option<String>,
    /// A command line that is repeated until it succeeds, before the template is saved.
    pub ready: Option<String>,
    /// Whether every step runs again.
    pub no_cache: bool,
    /// Whether any tenant and any S3 user may start from it.
    pub publish: bool,
}

/// What [`Host::save_with`](crate::Host::save_with) does besides saving.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SaveOptions {
    /// Whether a snapshot of that name is replaced.
    pub replace: bool,
    /// Whether any tenant and any S3 user may start from it.
    pub publish: bool,
    /// Whether the memory is left out, so that a start boots from the disk.
    pub disk_only: bool,
    /// Who runs the template's commands.
    pub user: Option<String>,
    /// Their working folder, which is an absolute path.
    pub workdir: Option<String>,
    /// More variables for them, which a published snapshot keeps too.
    pub env: BTreeMap<String, String>,
    /// A command line that is started in the sandbox first.
    pub start: Option<String>,
    /// A command line that is repeated until it succeeds, before the save.
    pub ready: Option<String>,
}

pub async fn build(node: &Node, name: &str, config: &Config, options: &BuildOptions) -> Result<(), Error> {
    node.snapshots().check_name_free(name, true)?;
    let path = options.dockerfile.clone().unwrap_or_else(|| options.context.join("Dockerfile"));
    let context = Context::open(&options.context, &path)?;
    let file = fs::read(&path).io_context("read", &path)?;
    let mut recipe = Recipe::from_dockerfile(&file, &options.arguments, options.target.as_deref())?;
    recipe.start.clone_from(&options.start);
    recipe.ready.clone_from(&options.ready);
    let mut bases = BTreeMap::new();
    for (_, base) in recipe.bases() {
        if let Some(template) = BuiltIn::named(base).filter(|_| base != name)
            && !node.images().exists(base)?
        {
            template.provide(node, config).await?;
        }
        bases.insert(base.to_owned(), Base::of_name(node, base, name));
    }
    let build = Build {
        context: Some(context),
        secrets: options.secrets.clone(),
        uses_cache: !options.no_cache,
        ..Build::new(recipe, bases, config.clone())
    };
    let template = build.run(node, &|_, line| report(node, line)).await?;
    template.store(node, &[name.into()], true, visibility(options.publish)).await
}

pub async fn save(sandbox: &Sandbox, name: &str, options: &SaveOptions) -> Result<(), Error> {
    let SaveOptions { replace, publish, disk_only, user, workdir, env, start, ready } = options.clone();
    let client = sandbox.as_ref();
    let node = client.node();
    node.snapshots().check_name_free(name, replace)?;
    if workdir.as_ref().is_some_and(|folder| !folder.starts_with('/')) {
        return Err(Error::Invalid("a template's working folder must be an absolute path".into()));
    }
    let argv = |line: Option<String>| {
        line.into_iter().flat_map(|line| ["/bin/sh".into(), "-c".into(), line]).collect()
    };
    let has_start = start.is_some() || ready.is_some();
    if has_start && disk_only {
        return Err(Error::Invalid(
            "a snapshot of the disk alone cannot have a start or a ready command".into(),
        ));
    }
    let start =
        StartCommand { argv: argv(start), ready: argv(ready), user: user.clone(), workdir: workdir.clone() };
    let env = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let own = ImageConfig { env, user, workdir, start: has_start.then_some(start), ..ImageConfig::default() };
    start::check(client, &own).await?;
    start::run(client, &own, &|_, line| report(node, line)).await?;
    let mut snapshot =
        HeldSnapshot::save(client, if disk_only { Contents::Disk } else { Contents::Whole }).await?;
    if own != ImageConfig::default() {
        let meta = &mut snapshot.record.meta;
        let old = meta.settings.clone();
        // The sandbox's variables would win over them.
        meta.config.env.retain(|name, _| !options.env.contains_key(name));
        let user = own.user.or(old.user.clone());
        let workdir = own.workdir.or(old.workdir.clone());
        let start =
            own.start.map(|start| StartCommand { user: user.clone(), workdir: workdir.clone(), ..start });
        let env = [old.env.clone(), own.env].concat();
        start::apply(meta, ImageConfig { env, user, workdir, start: start.or(old.start.clone()), ..old });
    }
    snapshot.store(node, &[name.into()], replace, visibility(publish)).await
}

fn visibility(is_published: bool) -> Visibility {
    if is_published { Visibility::Published } else { Visibility::Private }
}

fn report(node: &Node, line: Line) {
    let (indent, text) = match line {
        Line::Step(text) => ("", text),
        Line::Note(text) => ("  ", text),
        Line::Output(text) => ("  | ", text),
    };
    (node.progress)(&format!("{indent}{}", printable(&text.replace('\t', "    "))));
}
