//! `RUN`, with its mounts.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use serde_json::{Value, json};
use thawbox_api::error::system_error;
use thawbox_api::{Command, Error, Exit};
use thawbox_client::{Client, Event, Process};
use thawbox_guest_protocol::agent::{BUILD_STAGING, Scope};
use thawbox_state::CachedFile;
use tokio::sync::mpsc;

use crate::copy::{Parcel, Target};
use crate::log::Lines;
use crate::machine::{check_exit, write_blocking};
use crate::recipe::{CommandLine, Mount, MountKind, Run};
use crate::stage::StageBuilder;
use crate::{Failure, Line, invalid};

const SCRIPT: &str = "/run/thawbox/script";
const SIGKILL: u8 = 9;

/// A mount whose variables have been expanded.
struct Mounted {
    kind: MountKind,
    options: BTreeMap<String, String>,
    /// What a bind mount shows.
    parcel: Option<Parcel>,
    /// Where its files are in the guest, unless it is a secret or a tmpfs.
    staging: String,
}

pub async fn run(stage: &mut StageBuilder<'_>, run: &Run) -> Result<(), Failure> {
    let began = Instant::now();
    let mut lines = Lines::new(stage.build.secrets.values().map(Vec::as_slice));
    let Err(cause) = run_unless_cached(stage, run, &mut lines).await else { return Ok(()) };
    let blocked = match stage.client().filter(|_| run.has_network) {
        Some(client) => blocked_rules(client, began).await,
        None => Vec::new(),
    };
    Err(Failure { place: stage.place, cause: cause.into(), output: lines.tail.into(), blocked })
}

async fn run_unless_cached(
    stage: &mut StageBuilder<'_>,
    run: &Run,
    lines: &mut Lines<'_>,
) -> Result<(), Error> {
    let mut mounts = Vec::new();
    for mount in &run.mounts {
        mounts.push(Mounted::new(stage, mount, mounts.len()).await?);
    }
    let (argv, script) = match &run.command {
        CommandLine::Script(script) => (vec![SCRIPT.into()], Some(script)),
        line => (stage.argv(line), None),
    };
    let user = run.user.clone().unwrap_or_else(|| stage.user());
    let folder = stage.folder().map(str::to_owned);
    let mut env = stage.state.arguments.clone();
    let set = stage.state.settings.env.iter().filter_map(|setting| setting.split_once('='));
    env.extend(set.map(|(name, value)| (name.into(), value.into())));
    let shared = [&stage.state.disk.meta.config.env, &stage.build.config.env];
    let mounted = Vec::from_iter(mounts.iter().map(|mount| mount.identity(stage)));
    let description = json!(["run", argv, script, user, folder, env, shared, mounted, run.has_network]);
    let Some(key) = stage.unless_cached(description).await else { return Ok(()) };

    let mut command = Command::new(argv).user(user);
    // As in Docker, a proxy needs no ARG, and is no part of the key.
    let proxies =
        stage.build.recipe.given_arguments.iter().filter(|(name, _)| name.to_uppercase().ends_with("_PROXY"));
    for (name, value) in proxies.chain(&env) {
        command = command.env(name, value);
    }
    if let Some(folder) = folder {
        command = command.dir(folder);
    }
    stage.machine().await?;
    for mount in &mounts {
        command = mount.attach(stage, command).await?;
    }
    if let Some(script) = script {
        mount_file(stage, script.as_bytes(), [SCRIPT, "", "755"]).await?;
    }
    execute(stage, &command, run.has_network, lines).await?;
    for mount in
        mounts.iter().filter(|mount| mount.kind == MountKind::Cache && mount.option("readonly") != "true")
    {
        mount.store_cache(stage).await?;
    }
    if !mounts.is_empty() || script.is_some() {
        stage.running().tool(&["unmount-all"]).await?;
    }
    stage.save(&key).await
}

async fn execute(
    stage: &StageBuilder<'_>,
    command: &Command,
    has_network: bool,
    lines: &mut Lines<'_>,
) -> Result<(), Error> {
    let client = &stage.running().client;
    let began = Instant::now();
    if !has_network {
        client.deny_all().await?;
    }
    let process = client.exec(command).await?;
    let controls = process.controls();
    let exit = follow(process, lines, &|line| (stage.build.log)(stage.place, Line::Output(line))).await?;
    check_exit("the command", exit)?;
    // Nothing that a step has started outlives it.
    controls.signal(SIGKILL, Scope::Tree).await?;
    if !has_network {
        return client.set_egress(&stage.build.config.network.egress).await;
    }
    for rule in blocked_rules(client, began).await {
        stage.note(&format!("the network rules blocked something, which `--allow {rule}` would allow"));
    }
    Ok(())
}

/// Shows a command's output, and waits for its end.
pub async fn follow(
    mut process: Process,
    lines: &mut Lines<'_>,
    show: &(dyn Fn(&str) + Sync),
) -> Result<Exit, Error> {
    loop {
        let (complete, exit) = match process.next().await? {
            Event::Output(stream, bytes) => (lines.push(stream as usize, &bytes), None),
            Event::Exited(exit) => (lines.finish(), Some(exit)),
            _ => continue,
        };
        for line in complete {
            show(&line);
        }
        if let Some(exit) = exit {
            return Ok(exit);
        }
    }
}

/// The rules that would allow what has been blocked since `time`. A look-up does not say which port it was for.
pub async fn blocked_rules(client: &Client, time: Instant) -> Vec<String> {
    let rules = |destination: String| {
        if destination.contains(':') {
            vec![destination]
        } else {
            vec![format!("{destination}:443"), format!("{destination}:80")]
        }
    };
    client.blocked_since(time).await.unwrap_or_default().into_iter().flat_map(rules).collect()
}

async fn mount_file(
    stage: &StageBuilder<'_>,
    content: &[u8],
    [target, owner, mode]: [&str; 3],
) -> Result<(), Error> {
    let content = content.to_vec();
    let produce = |sender| write_blocking(sender, move |output| output.write_all(&content));
    stage.running().feed_tool(&["mount-stdin", target, owner, mode], produce).await
}

impl Mounted {
    async fn new(
        stage: &StageBuilder<'_>,
        Mount { kind, options }: &Mount,
        index: usize,
    ) -> Result<Self, Error> {
        let options = options.iter().map(|(name, value)| Ok((name.clone(), stage.expand(value)?)));
        let mut options: BTreeMap<_, _> = options.collect::<Result<_, Error>>()?;
        if let Some(target) = options.get_mut("target") {
            *target = stage.absolute(target);
        }
        let source = vec![options.get("source").cloned().unwrap_or(".".into())];
        let parcel = match kind {
            MountKind::Bind(Some(index)) => Some(Parcel::Stage(stage.earlier[index].clone().into(), source)),
            MountKind::Bind(None) => Some(Parcel::of_context(stage, source).await?),
            _ => None,
        };
        Ok(Self { kind: *kind, options, parcel, staging: format!("{BUILD_STAGING}/{index}") })
    }

    /// It is empty if it is not given.
    fn option(&self, name: &str) -> &str {
        self.options.get(name).map_or("", String::as_str)
    }

    fn id(&self) -> &str {
        let target = self.option("target");
        let default =
            if self.kind == MountKind::Secret { target.rsplit('/').next().unwrap_or(target) } else { target };
        self.options.get("id").map_or(default, String::as_str)
    }

    fn owner(&self) -> String {
        ["uid", "gid"].map(|name| self.options.get(name).map_or("0", String::as_str)).join(":")
    }

    /// Identifies it in a cache key. That says whether a secret is given, but does not depend on the secret's value.
    fn identity(&self, stage: &StageBuilder) -> Value {
        let is_given = self.kind == MountKind::Secret && stage.build.secrets.contains_key(self.id());
        json!([
            format!("{:?}", self.kind),
            self.options,
            self.parcel.as_ref().map(Parcel::identity),
            is_given
        ])
    }

    /// Mounts it, or adds its variable to `command`.
    async fn attach(&self, stage: &StageBuilder<'_>, command: Command) -> Result<Command, Error> {
        let machine = stage.running();
        let target = self.option("target");
        let is_read_only = match self.kind {
            MountKind::Secret => return self.attach_secret(stage, command).await,
            MountKind::Tmpfs => return machine.tool(&["tmpfs", target]).await.map(|()| command),
            MountKind::Bind(_) => self.option("readonly") != "false",
            MountKind::Cache => {
                machine.tool(&["create-folder", &self.staging, &self.owner(), self.option("mode")]).await?;
                if let Some(mut file) = stage.build.cache.open(CachedFile::Mount, self.id()) {
                    let produce =
                        |sender| write_blocking(sender, move |output| io::copy(&mut file, output).map(drop));
                    machine.feed_tool(&["unpack", &self.staging, "0", "", "", "."], produce).await?;
                }
                self.option("readonly") == "true"
            }
        };
        if let Some(parcel) = &self.parcel {
            parcel.deliver(stage, Target { path: &self.staging, owner: "", mode: "" }).await?;
        }
        machine
            .tool(&["bind", &self.staging, target, if is_read_only { "ro" } else { "rw" }])
            .await
            .map(|()| command)
    }

    async fn attach_secret(&self, stage: &StageBuilder<'_>, command: Command) -> Result<Command, Error> {
        let id = self.id();
        let Some(secret) = stage.build.secrets.get(id) else {
            let cure = format!("the secret {id:?} is not given: pass --secret id={id},src=FILE");
            if self.option("required") == "true" {
                return Err(invalid(cure));
            }
            stage.note(&cure);
            return Ok(command);
        };
        let default = self.option("env").is_empty().then(|| format!("/run/secrets/{id}"));
        if let Some(target) = self.options.get("target").or(default.as_ref()) {
            mount_file(stage, secret, [target, &self.owner(), self.option("mode")]).await?;
        }
        Ok(match self.option("env") {
            "" => command,
            name => command.env(name, OsStr::from_bytes(secret)),
        })
    }

    /// Keeps what a cache mount holds now for later builds, unless that is more than the disk or the cache has room for.
    async fn store_cache(&self, stage: &StageBuilder<'_>) -> Result<(), Error> {
        let cache = &stage.build.cache;
        let limit = stage.build.cache_bytes.min(stage.state.disk.manifest.size.disk);
        let (sender, mut pieces) = mpsc::channel::<Vec<u8>>(1);
        let receive = async move {
            let mut file = cache.new_file(CachedFile::Mount)?;
            let mut bytes = 0;
            while let Some(piece) = pieces.recv().await {
                bytes += piece.len() as u64;
                if bytes > limit {
                    return Ok(None);
                }
                file.write_all(&piece).map_err(system_error("keep a cache mount"))?;
            }
            Ok::<_, Error>(Some(file))
        };
        let arguments = ["pack", &self.staging];
        let (sent, received) = tokio::join!(stage.running().read_from_tool(&arguments, sender), receive);
        sent?;
        received?.map_or(Ok(()), |file| cache.store(CachedFile::Mount, self.id(), file))
    }
}
