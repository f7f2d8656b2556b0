//! A guest that is restored before anybody has asked for it. It has no folder, no log and no user.

use std::time::{Duration, Instant};

use thawbox_machine::{Console, Machine};
use thawbox_protocol::agent::{Op, Reply, Tie};
use thawbox_protocol::message::asynchronous::receive;
use thawbox_store::Digest;

use super::defaults;
use super::maker::{Maker, Started};
use crate::{Command, Config, Error, Host, state};

/// How long a login shell gets. It is killed then, and the guest serves all the same.
const REHEARSAL: Duration = Duration::from_secs(20);

/// A guest that waits to become a sandbox. Dropping it stops the guest.
pub struct Spare {
    pub(super) id: String,
    /// Only the settings that are fixed once a monitor runs.
    fixed: Config,
    image: Option<Digest>,
    started: Started,
}

impl Spare {
    /// Restores a guest for sandboxes like `config`, which must start from an image.
    pub async fn start(host: &Host, config: &Config) -> Result<Self, Error> {
        if config.from.is_some() || config.console.is_some() {
            return Err(Error::Invalid(
                "a pool needs an image, and cannot have a snapshot or a console".into(),
            ));
        }
        let (fixed, id) = (fixed_part(&host.admit(config)?), state::new_id()?);
        let platform = host.platform_for(&fixed)?;
        let maker = Maker { host, platform: &platform, config: &fixed, id: &id, program: "python3" };
        let (image, started) = (image_of(host, &fixed), maker.fresh(&Console::default()).await?);
        // The pages that a first command would wait for arrive now. An image need not have this shell.
        let shell = Command::new(["/bin/bash", "-l", "-c", "/bin/true; true"]).timeout(REHEARSAL);
        let rehearsal = rehearse(&started.machine, defaults::apply(&started.settings, shell.op(Tie::Owned))?);
        tokio::time::timeout(2 * REHEARSAL, rehearsal).await.map_err(|_| Error::Overdue)??;
        started.machine.ask(Op::Settle).await?;
        Ok(Self { id, fixed, image, started })
    }

    /// Whether it can become a sandbox with these settings, which have been checked.
    pub fn fits(&self, config: &Config) -> bool {
        config.from.is_none() && config.console.is_none() && fixed_part(config) == self.fixed
    }

    /// Whether its guest still runs, and its image has not been replaced.
    pub fn is_sound(&self, host: &Host) -> bool {
        self.started.machine.monitor.is_running() && image_of(host, &self.fixed) == self.image
    }

    /// Stops the guest, and waits until it is gone.
    pub async fn stop(self) {
        self.started.machine.monitor.kill();
        self.started.machine.monitor.stopped().await;
    }

    pub(super) fn adopt(self, config: &Config) -> Started {
        let mut started = Started { asked: Instant::now(), ..self.started };
        started.template.iter_mut().for_each(|template| template.is_new = false);
        started.machine.set_prefixes(config.s3.for_guest());
        started
    }
}

async fn rehearse(machine: &Machine, command: Op) -> Result<(), Error> {
    let mut guest = machine.request(command).await?;
    while let Ok(Reply::Started { .. } | Reply::Output(..)) = receive(&mut guest).await {}
    Ok(())
}

fn image_of(host: &Host, config: &Config) -> Option<Digest> {
    Some(state::Images::new(&host.home).load(config.image.as_deref()?).ok()??.digest)
}

fn fixed_part(config: &Config) -> Config {
    let Config {
        image,
        volumes,
        jail,
        limits,
        share_pages,
        sudo,
        cold,
        kernel,
        kernel_args,
        memory_backend,
        accel,
        boot_timeout,
        cpus: _,
        memory: _,
        disk: _,
        from: _,
        console: _,
        name: _,
        tenant: _,
        env: _,
        lease: _,
        lease_extend: _,
        on_expiry: _,
        network: _,
        secrets: _,
        s3: _,
        audit: _,
        alerts: _,
        allow_sensitive: _,
        serve: _,
    } = config.clone();
    Config {
        image: image.filter(|name| name != crate::config::DEFAULT_IMAGE),
        volumes,
        jail,
        limits,
        share_pages,
        sudo,
        cold,
        kernel,
        kernel_args,
        memory_backend,
        accel,
        boot_timeout,
        ..Config::of_shape(config.shape())
    }
}
