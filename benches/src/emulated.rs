//! Moves a benchmark into the emulated host.
//!
//! This machine's files are slow to reach from there, so the programs, the kernel and the image are first
//! copied to its own disk. The plan goes in as an argument, and the rows come back on stdout, both as JSON.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use thawbox_client::Agent;
use thawbox_emulator::{SCRATCH_FOLDER, immutable_path};
use thawbox_guest_protocol::agent::AttachMode;
use thawbox_sandbox::{Accel, Command, Event, Host, Stream};
use thawbox_store::{Blob, Cache, Digest, IoContext};

use crate::firecracker::HUGE_PAGE;
use crate::{Error, Plan, Row, Scenario, scenarios};

/// Copies `thawbox`, its monitor, and Firecracker and its kernel if they are given, to a folder, and runs the first.
/// For Firecracker it also mounts debugfs, and reserves huge pages until the end if they take at most a third of
/// the memory.
const INSTALL: &str = r#"set -e; folder=$5; request=$6; huge_pages=$7; mkdir -p "$folder"
    cp -f "$1" "$folder/thawbox"; cp -f "$2" "$folder/thawbox-vmm"
    [ -z "$3" ] || cp -f "$3" "$folder/firecracker"; [ -z "$4" ] || cp -f "$4" "$folder/vmlinux"
    [ -z "$3" ] || [ -d /sys/kernel/debug/kvm ] || mount -t debugfs debugfs /sys/kernel/debug
    read -r _ total_kib _ </proc/meminfo
    if [ "$huge_pages" -gt 0 ] && [ $((huge_pages * 2048 * 3)) -le "$total_kib" ]; then
        trap 'echo 0 >/proc/sys/vm/nr_hugepages' EXIT
        echo "$huge_pages" >/proc/sys/vm/nr_hugepages
    fi
    sync; "$folder/thawbox" bench --inside "$request""#;

/// What the part on the emulated host is told.
#[derive(Serialize, Deserialize)]
struct InsideRequest {
    plan: Plan,
    /// The real cache, and the default image in it if that is used.
    cache: PathBuf,
    image: Option<Digest>,
}

pub(crate) async fn run_on_emulated_host(host: &Host, plan: &Plan) -> Result<Vec<Row>, Error> {
    let launcher = host.as_ref().launcher(Accel::Emulated)?;
    let boot_spec = crate::boot_spec(host, &plan.config).await?;
    let copy = |program: &Path| launcher.cache.copy_of(program).map(|blob: Blob| immutable_path(&blob.path));
    let folder = Path::new(SCRATCH_FOLDER).join("bench");
    let programs = folder.join(std::process::id().to_string());

    let mut inner = plan.clone();
    inner.firecracker = plan.firecracker.as_ref().map(|_| programs.join("firecracker"));
    inner.firecracker_kernel = plan.firecracker_kernel.as_ref().map(|_| programs.join("vmlinux"));
    inner.config.kernel = Some(immutable_path(&boot_spec.kernel.path));
    inner.config.kernel_args = Some(boot_spec.arguments.clone());
    inner.config.boot_timeout = Some(thawbox_sandbox::Time(boot_spec.boot_timeout));
    inner.config.accel = Some(Accel::Kvm);
    let image = boot_spec.image.path.starts_with(launcher.cache.folder()).then_some(boot_spec.image.digest);
    let request = InsideRequest { plan: inner, cache: immutable_path(launcher.cache.folder()), image };
    let request = serde_json::to_string(&request).map_err(Error::system("pass on the plan"))?;

    let own = copy(&env::current_exe().map_err(Error::system("find this program"))?)?;
    let firecracker = plan.firecracker.as_deref().map(copy).transpose()?.unwrap_or_default();
    let kernel = plan.firecracker_kernel.as_deref().map(copy).transpose()?.unwrap_or_default();
    let needs_huge_pages = plan.firecracker.is_some() && plan.wants_any(&Scenario::WITH_HUGE_PAGES);
    let huge_pages = if needs_huge_pages { boot_spec.size.memory / HUGE_PAGE } else { 0 }.to_string();
    let paths =
        [own, copy(&launcher.monitor)?, firecracker, kernel, programs, request.into(), huge_pages.into()];
    let argv = ["sh", "-c", INSTALL, "sh"].map(PathBuf::from).into_iter().chain(paths);
    let mut process = Agent::of_emulated_host(host.as_ref(), false)
        .exec(
            &Command::new(argv)
                .env("XDG_CACHE_HOME", folder)
                .env("THAWBOX_HOME", host.home())
                .dir(env::current_dir().unwrap_or_default()),
            AttachMode::Owned,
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
pub async fn run_inside(host: &Host, request: &str) -> Result<String, Error> {
    let InsideRequest { plan, cache, image } =
        serde_json::from_str(request).map_err(Error::system("read the plan"))?;
    let launcher = host.as_ref().launcher(Accel::Kvm)?;
    if let Some(image) = image {
        launcher.cache.import(&Cache::new(cache), &image)?;
    }
    let rows = scenarios::measure_on_kvm(host, &plan).await;
    if let Some(programs) = launcher.monitor.parent().filter(|folder| folder.starts_with(SCRATCH_FOLDER)) {
        fs::remove_dir_all(programs).io_context("remove", programs)?;
    }
    serde_json::to_string(&rows?).map_err(Error::system("pass on the results"))
}
