//! The template that E2B's code interpreter SDKs ask for, and a client of the server in it.

use std::collections::BTreeMap;

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use thawbox_api::config::for_snapshot;
use thawbox_api::error::host_error;
use thawbox_api::{Cause, Config, Error};
use thawbox_client::snapshots::Visibility;
use thawbox_client::{Client, FirstCommand, LocalSandbox};
use thawbox_protocol::text::printable;
use thawbox_store::Digest;
use thawbox_supervisor::Node;
use thawbox_vmm_client::spawn_blocking;

use crate::recipe::{Action, Copy, Origin, Sources, Stage, Step};
use crate::word::Word;
use crate::{Base, Build, Line, Place, Recipe};

/// The template's name.
pub const NAME: &str = "code-interpreter-v1";
const PORT: u16 = 49999;
const FOLDER: &str = "/opt/code-interpreter/";
/// As many as a working set is learned from.
const REHEARSALS: usize = 3;
/// The longest event that [`execute`] takes.
const MAX_EVENT: usize = 32 << 20;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../code-interpreter/", $name)))),*] };
}

const FILES: &[(&str, &str)] = &files! {
    "bash_kernel.py", "chart_axis.py", "charts.py", "contexts.py", "events.py", "guest_agent.py",
    "import_hooks.py", "javascript_commands.cjs", "javascript_imports.cjs", "javascript_kernel.cjs",
    "javascript_kernel.py", "kernel.py", "piped_kernel.py", "python_kernel.py", "python_kernel_main.py",
    "randomness.py", "rich_results.py", "routes.py", "server.py", "warm_up.py"
};

/// Builds the template unless it exists. Of several processes that ask at once, one does.
pub async fn provide(node: &Node, like: &Config) -> Result<(), Error> {
    let is_missing = || matches!(node.snapshots().load(NAME), Err(Error::NotFound(..)));
    if !is_missing() {
        return Ok(());
    }
    // Only one caller in a process takes a thread to wait for the other processes.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = TURN.lock().await;
    let Node { cache, progress, .. } = node.clone();
    let key = Digest::of(node.home.path().as_os_str().as_encoded_bytes());
    let _lock = spawn_blocking(move || cache.lock(NAME, &key, &*progress)).await?;
    if is_missing() { Box::pin(build(node, like)).await } else { Ok(()) }
}

/// Builds and publishes the template, in the place of an earlier one. Of `like`, only the machine's size and kind count.
pub async fn build(node: &Node, like: &Config) -> Result<(), Error> {
    let mut config = Config::default();
    config.cpus = like.cpus;
    config.memory = like.memory;
    config.disk = like.disk;
    config.accel = like.accel;
    config.jail = like.jail;
    config.boot_timeout = like.boot_timeout;
    let log = |_, line: Line| {
        let (Line::Step(text) | Line::Note(text) | Line::Output(text)) = line;
        (node.progress)(&format!("building {NAME}: {}", printable(text)));
    };
    let bases = BTreeMap::from([(NAME.into(), Base::CodeInterpreter)]);
    let template = Build::new(recipe(), bases, config.clone()).run(node, &log).await?;
    template.store(node, &[NAME.into()], true, Visibility::Published).await?;

    // So that no user's first cell has to wait for its pages.
    config.tenant = like.tenant.clone();
    let spec = node.resolve(&for_snapshot(config, NAME))?;
    for _ in 0..REHEARSALS {
        let (client, _owner) = LocalSandbox::start(node, spec.clone(), FirstCommand::default()).await?;
        for _ in 0..2 {
            execute(&client, &json!({ "code": "print(6); 6 * 7" }), &mut |_| {}).await?;
        }
        client.remove_running(Cause::Requested).await?;
    }
    Ok(())
}

fn recipe() -> Recipe {
    let files = FILES.iter().map(|(name, content)| ((*name).into(), Word::literal(content)));
    let copy = Copy {
        sources: Sources::Inline(files.collect()),
        destination: Word::literal(FOLDER),
        owner: None,
        mode: None,
    };
    let step = Step {
        place: Place::Base,
        text: format!("COPY {FOLDER}"),
        is_forced: false,
        action: Action::Copy(copy),
    };
    Recipe {
        stages: vec![Stage { from: Origin::Name(NAME.into()), place: Place::Base, steps: vec![step] }],
        start: Some(format!("exec python3 {FOLDER}server.py")),
        ready: Some(format!("curl -sf http://127.0.0.1:{PORT}/health")),
        ..Recipe::default()
    }
}

/// Has the interpreter in a sandbox run a cell, and passes on each event. Dropping the future interrupts the cell.
pub async fn execute(
    sandbox: &Client,
    cell: &Value,
    on_event: &mut (dyn FnMut(Value) + Send),
) -> Result<(), Error> {
    let stream = sandbox.connect_port(PORT).await.map_err(|error| match error {
        Error::Guest(_) => {
            Error::Guest(format!("no code interpreter runs in the sandbox: start it with --from {NAME}"))
        }
        error => error,
    })?;
    let broken =
        |error: hyper::Error| Error::Guest(format!("the code interpreter's answer is broken: {error}"));
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    let request = Request::post("/execute")
        .header(header::HOST, "localhost")
        .header(header::CONTENT_TYPE, "application/json");
    let request = request.body(Full::new(Bytes::from(cell.to_string()))).map_err(host_error)?;
    let exchange = async move {
        let mut response = sender.send_request(request).await.map_err(broken)?;
        let mut unread = Vec::new();
        while let Some(frame) = response.frame().await {
            let data = frame.map_err(broken)?.into_data().unwrap_or_default();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                unread.extend(piece);
                if piece.ends_with(b"\n") && response.status().is_success() {
                    on_event(serde_json::from_slice(&std::mem::take(&mut unread)).unwrap_or_default());
                }
            }
            if unread.len() > MAX_EVENT {
                return Err(Error::Guest(format!("a result is larger than {} MiB", MAX_EVENT >> 20)));
            }
        }
        if response.status().is_success() {
            Ok(())
        } else {
            Err(Error::Guest(printable(String::from_utf8_lossy(&unread).trim())))
        }
    };
    let drive = async {
        // The exchange sees any error.
        let _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = exchange => outcome,
        never = drive => never,
    }
}
