//! Moves a benchmark into the emulated host.
//!
//! This machine's files are slow to reach from there, so the programs, the kernel and the image are first
//! copied to its own disk. The plan goes in as an argument, and the rows come back on stdout, both as JSON.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use thawbox_emulator::{SCRATCH_FOLDER, immutable_path};
use thawbox_sandbox::{Accel, Command, Event, Host, Stream};
use thawbox_store::{Blob, Cache, Digest, IoContext};

use crate::{Error, Plan, Row, scenarios};

/// Copies the first three arguments, if they are there, to the folder in the fourth, and runs the first.
const INSTALL: &str = r#"set -e; mkdir -p "$4"
    cp -f "$1" "$4/thawbox"; cp -f "$2" "$4/thawbox-vmm"; [ -z "$3" ] || cp -f "$3" "$4/firecracker"
    sync; exec "$4/thawbox" bench --inside "$5""#;

#[derive(Serialize, Deserialize)]
struct Order {
    plan: Plan,
    /// The real cache, and the default image in it if that is used.
    cache: PathBuf,
    image: Option<Digest>,
}

pub(crate) async fn run_there(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let (platform, blueprint) = (host.platform(Accel::Emulated)?, host.blueprint(&plan.config).await?);
    let copy = |program: &Path| platform.cache.copy_of(program).map(|blob: Blob| immutable_path(&blob.path));
    let folder = Path::new(SCRATCH_FOLDER).join("bench");
    let programs = folder.join(std::process::id().to_string());

    let mut inner = plan.clone();
    inner.firecracker = plan.firecracker.as_ref().map(|_| programs.join("firecracker"));
    inner.config.kernel = Some(immutable_path(&blueprint.kernel.path));
    inner.config.kernel_args = Some(blueprint.arguments.clone());
    inner.config.boot_timeout = Some(thawbox_sandbox::Time(blueprint.patience));
    inner.config.accel = Some(Accel::Kvm);
    let image = blueprint.image.path.starts_with(platform.cache.folder()).then_some(blueprint.image.digest);
    let order = Order { plan: inner, cache: immutable_path(platform.cache.folder()), image };
    let order = serde_json::to_string(&order).map_err(Error::system("pass on the plan"))?;

    let own = copy(&env::current_exe().map_err(Error::system("find this program"))?)?;
    let firecracker = plan.firecracker.as_deref().map(copy).transpose()?.unwrap_or_default();
    let paths = [own, copy(&platform.monitor)?, firecracker, programs, order.into()];
    let argv = ["sh", "-c", INSTALL, "sh"].map(PathBuf::from).into_iter().chain(paths);
    let mut process = host
        .emulate(
            &Command::new(argv)
                .env("XDG_CACHE_HOME", folder)
                .env("THAWBOX_HOME", host.home())
                .dir(env::current_dir().unwrap_or_default()),
        )
        .await?;
    let mut rows = Vec::new();
    loop {
        match process.next().await? {
            Event::Output(Stream::Stdout, bytes) => rows.extend(bytes),
            Event::Output(Stream::Stderr, bytes) => eprint!("{}", String::from_utf8_lossy(&bytes)),
            Event::Exited(exit) if exit.code == 0 => {
                return serde_json::from_slice(&rows).map_err(|_| Error::Inside);
            }
            Event::Exited(_) => return Err(Error::Inside),
            _ => {}
        }
    }
}

/// The part that runs on the emulated host. Returns what to print.
pub async fn run_inside(host: &Host, order: &str) -> Result<String, Error> {
    let Order { plan, cache, image } = serde_json::from_str(order).map_err(Error::system("read the plan"))?;
    let platform = host.platform(Accel::Kvm)?;
    image.map_or(Ok(()), |image| platform.cache.import(&Cache::new(cache), &image))?;
    let rows = scenarios::with_guests(host, &plan).await;
    if let Some(programs) = platform.monitor.parent().filter(|folder| folder.starts_with(SCRATCH_FOLDER)) {
        fs::remove_dir_all(programs).doing("remove", programs)?;
    }
    serde_json::to_string(&rows?).map_err(Error::system("pass on the results"))
}
