//! Confines the monitor, so that a guest which takes it over has gained nothing.
//!
//! The monitor enters a [`Cell`], opens what it needs, and closes the cell while it still has one thread. Each
//! thread then seals itself with a list of system calls, and no vCPU runs until all have.

mod calls;
mod identity;
mod limits;
mod mounts;
mod paths;
mod threads;

use std::io;
use std::path::Path;

pub use calls::Role;
use calls::Sharing;
use mounts::View;
use thawbox_protocol::jail::{Isolation, Jail, Layer, Missing};
use thawbox_protocol::monitor::Share;
pub use threads::{Seal, wait_until_sealed};

use crate::error::{Error, HostContext};

/// A jail that is still open.
pub struct Cell<'a> {
    jail: Jail,
    isolation: &'a Isolation,
    shares: &'a [Share],
    view: Option<View>,
    missing: Missing,
}

impl<'a> Cell<'a> {
    /// Takes on the limits. With shares, every file that is opened from here on is on a read-only mount, unless
    /// that is through [`Self::scratch`].
    pub fn enter(
        (jail, isolation): &'a (Jail, Isolation),
        shares: &'a [Share],
        scratch: &Path,
    ) -> Result<Self, Error> {
        let mut cell = Self { jail: *jail, isolation, shares, view: None, missing: Vec::new() };
        cell.note(Layer::Cgroup, limits::join(isolation));
        // Without shares, no thread has a system call that takes a path.
        if *jail != Jail::Off && !shares.is_empty() && cell.note(Layer::Mounts, mounts::unshare()) {
            cell.view = Some(View::build(shares, scratch)?);
        }
        Ok(cell)
    }

    /// The way to the scratch folder, if its own path no longer serves.
    pub fn scratch(&self) -> Option<&Path> {
        self.view.as_ref().map(View::scratch)
    }

    /// Has `open` open the shares where they now are, and gives up everything else. There must be one thread.
    pub fn close<T>(
        mut self,
        open: impl FnOnce(&[Share]) -> Result<T, Error>,
    ) -> Result<(T, Missing), Error> {
        let shares = self.view.take().map_or_else(|| Ok(self.shares.to_vec()), View::move_in)?;
        let opened = open(&shares)?;
        if self.jail != Jail::Off {
            identity::forgo_gains().host("give up new privileges")?;
            let folders = paths::open(&shares)?;
            let pinned =
                |share: &Share| self.jail == Jail::Strict || self.isolation.pinned.contains(&share.name);
            self.note(Layer::Landlock, paths::restrict(&folders, pinned));
            let owner = identity::give_up(&folders, self.isolation.account.as_ref())?;
            self.note(Layer::Identity, identity::check());
            if let Some((index, uid)) = owner.and_then(|uid| Some((paths::first_unusable(&folders)?, uid))) {
                return Err(Error::OtherOwner(self.shares[index].folder.as_ref().into(), uid));
            }
            if self.note(Layer::Seccomp, threads::check_support()) {
                threads::require_seals(Sharing::of(&shares));
            }
        }
        match self.missing.first().filter(|_| self.jail == Jail::Strict) {
            Some((layer, cause)) => Err(Error::Unconfined(*layer, cause.clone())),
            None => Ok((opened, self.missing)),
        }
    }

    /// Returns whether `layer` is in force.
    fn note(&mut self, layer: Layer, outcome: io::Result<()>) -> bool {
        outcome.map_err(|cause| self.missing.push((layer, cause.to_string()))).is_ok()
    }
}

/// Readies a process that has only just started. Whoever started it may have leaked descriptors.
pub fn prepare() {
    identity::close_inherited();
    calls::keep_one_arena();
}

/// Enters a jail for good, and tells which layers a sandbox would lack. There must be one thread.
pub fn probe() -> Result<Missing, Error> {
    let confinement = (Jail::On, Isolation::default());
    let mut cell = Cell::enter(&confinement, &[], Path::new("/"))?;
    cell.note(Layer::Cgroup, limits::check());
    if cell.note(Layer::Mounts, mounts::unshare()) {
        cell.view = Some(View::build(&[], Path::new("/dev"))?);
    }
    let ((), missing) = cell.close(|_| Ok(()))?;
    Seal::new(Role::Main).apply();
    Ok(missing)
}

/// Puts what was being done before the cause of a missing layer.
fn cannot<E: Into<io::Error>>(action: impl std::fmt::Display) -> impl FnOnce(E) -> io::Error {
    move |cause| io::Error::other(format!("cannot {action}: {}", cause.into()))
}
