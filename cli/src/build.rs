//! `build`, and `snapshot save`.

use std::env;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::Args;
use thawbox_sandbox::{BuildOptions, Host, SaveOptions};
use thawbox_state::BuildCache;
use thawbox_supervisor::Node;

use crate::args::SandboxOptions;
use crate::signals::Signals;
use crate::stdio::say;

/// As in Docker.
const MAX_SECRET: usize = 500 << 10;

#[derive(Args)]
#[command(mut_arg("secret", |secret| secret.value_name("id=ID,src=FILE|id=ID,env=VAR|VAR@HOST").help(
    "A file or a variable for a step's secret mount; or a variable that steps may send to a host without seeing it"
)))]
pub struct Build {
    /// The template's name, as NAME or NAME:TAG. An earlier one is replaced once the build has succeeded
    #[arg(short, long, value_name = "NAME", required_unless_present = "prune")]
    tag: Option<String>,
    /// The Dockerfile [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The value of an ARG; without one, that of your variable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    #[command(flatten)]
    start: StartOptions,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Let every tenant and S3 user start from it
    #[arg(long)]
    publish: bool,
    /// Build nothing, and empty the cache of steps
    #[arg(long, conflicts_with_all = ["tag", "context"])]
    prune: bool,
    /// The folder that COPY takes files from
    #[arg(required_unless_present = "prune")]
    context: Option<PathBuf>,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

#[derive(Args)]
struct StartOptions {
    /// A command line that the template has running, such as a server
    #[arg(long, value_name = "CMD")]
    start: Option<String>,
    /// A command line that is repeated until it succeeds, before the save [default: wait 20s after --start]
    #[arg(long, value_name = "CMD")]
    ready: Option<String>,
}

#[derive(Args)]
pub struct Save {
    /// A sandbox's id or name
    id: String,
    /// The snapshot's name, as NAME or NAME:TAG
    name: String,
    /// Replace a snapshot that has this name
    #[arg(short, long)]
    force: bool,
    /// Let any S3 user start from it, and read all that the guest had in its memory and on its disk
    #[arg(long)]
    publish: bool,
    /// Leave out the memory and the processes, so that a start boots from the disk
    #[arg(long, conflicts_with_all = ["start", "ready"])]
    disk_only: bool,
    /// Who runs the commands of the sandboxes that start from it
    #[arg(short, long)]
    user: Option<String>,
    /// Their working folder
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// A variable for them; without a value, yours
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    #[command(flatten)]
    start: StartOptions,
}

pub async fn build(host: &Host, flags: Build) -> anyhow::Result<u8> {
    let Build { tag, file, build_arg, target, start, no_cache, publish, prune: _, context, mut sandbox } =
        flags;
    let secrets = sandbox.network.take_build_secrets();
    let config = sandbox.into_config()?;
    let (Some(name), Some(context)) = (tag, context) else {
        let node: &Node = host.as_ref();
        BuildCache::new(&node.home, config.tenant.as_deref()).prune(0)?;
        node.collect_garbage_soon();
        return Ok(0);
    };
    let mut options = BuildOptions::default();
    options.context = context;
    options.dockerfile = file.map(|path| if path.as_os_str() == "-" { "/dev/stdin".into() } else { path });
    options.arguments = build_arg.iter().filter_map(|text| assignment(text)).collect();
    options.target = target;
    options.secrets = secrets.iter().map(|text| secret(text)).collect::<Result<_, _>>()?;
    options.start = start.start;
    options.ready = start.ready;
    options.no_cache = no_cache;
    options.publish = publish;
    match Signals::catch()?.interrupt(host.build(&name, &config, &options)).await {
        Ok(built) => built?,
        Err(status) => return Ok(status),
    }
    say(&format!("built; start it with `thawbox run --from {name}`"));
    Ok(0)
}

pub async fn save(
    host: &Host,
    Save { id, name, force, publish, disk_only, user, workdir, env, start }: Save,
) -> anyhow::Result<()> {
    let mut options = SaveOptions::default();
    options.replace = force;
    options.publish = publish;
    options.disk_only = disk_only;
    options.user = user;
    options.workdir = workdir;
    options.env = env.iter().filter_map(|text| assignment(text)).collect();
    options.start = start.start;
    options.ready = start.ready;
    Ok(host.save_with(&host.open(&id).await?, &name, &options).await?)
}

/// As in Docker, a bare name that is not set here is left out.
fn assignment(text: &str) -> Option<(String, String)> {
    match text.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((text.into(), env::var(text).ok()?)),
    }
}

/// No error quotes the text, which may hold the secret by mistake.
fn secret(text: &str) -> anyhow::Result<(String, Vec<u8>)> {
    const FORM: &str = "a build's secret is id=ID,src=FILE or id=ID,env=VAR";
    let (mut id, mut file, mut variable, mut is_variable) = (None, None, None, false);
    for option in text.split(',') {
        match option.split_once('=').context(FORM)? {
            ("id", value) => id = Some(value),
            ("src" | "source", value) => file = Some(value),
            ("env", value) => variable = Some(value),
            ("type", kind @ ("env" | "file")) => is_variable = kind == "env",
            _ => bail!(FORM),
        }
    }
    let id = id.context(FORM)?;
    let content = match file.filter(|_| !is_variable) {
        Some(path) => fs::read(path).with_context(|| format!("cannot read the file of the secret {id:?}"))?,
        None => {
            let value = env::var_os(variable.or(file).unwrap_or(id));
            value.with_context(|| format!("the variable of the secret {id:?} is not set"))?.into_vec()
        }
    };
    if content.len() > MAX_SECRET {
        bail!("the secret {id:?} is larger than {} KiB", MAX_SECRET >> 10);
    }
    Ok((id.into(), content))
}
