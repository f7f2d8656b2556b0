//! Gives a guest that has just been restored its own time, entropy and hostname.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Mutex;

use rustix::time::{self, ClockId, Timespec};
use thawbox_guest_protocol::agent::GuestInit;
use thawbox_protocol::lock;

use crate::failure::{Context, invalid};
use crate::sys::random;

const MAX_HOSTNAME_BYTES: usize = 64;

/// Applies each [`GuestInit`] once.
pub struct GuestInitializer {
    random: File,
    /// Locked while one is applied, so that other requests that carry it wait.
    applied: Mutex<Option<Applied>>,
}

struct Applied {
    id: u64,
    sudo: bool,
}

impl GuestInitializer {
    /// It keeps `/dev/urandom` open, since root may delete that.
    pub fn new() -> io::Result<Self> {
        let random = File::open("/dev/urandom").cannot("open /dev/urandom")?;
        Ok(Self { random, applied: Mutex::default() })
    }

    /// `rest` does the caller's part. If that fails, the next request that carries `init` starts again.
    pub fn apply(&self, init: &GuestInit, rest: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let GuestInit { id, time, entropy, ref hostname, sudo, mounts: _, owner: _, s3_mounts: _ } = *init;
        let mut applied = lock(&self.applied);
        if applied.as_ref().is_some_and(|applied| applied.id == id) {
            return Ok(());
        }
        check_hostname(hostname)?;
        let time = Timespec::try_from(time).map_err(|_| invalid("the time is out of range"))?;
        time::clock_settime(ClockId::Realtime, time).cannot("set the clock")?;
        random::reseed(self.random.as_fd(), entropy).cannot("reseed the random number generator")?;
        rustix::system::sethostname(hostname.as_bytes()).cannot("set the hostname")?;
        rest()?;
        *applied = Some(Applied { id, sudo });
        Ok(())
    }

    /// Whether commands may gain privileges.
    pub(crate) fn allows_sudo(&self) -> bool {
        lock(&self.applied).as_ref().is_none_or(|applied| applied.sudo)
    }
}

fn check_hostname(name: &str) -> io::Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if (1..=MAX_HOSTNAME_BYTES).contains(&name.len()) && name.bytes().all(allowed) {
        return Ok(());
    }
    Err(invalid(format!(
        "the hostname {name:?} is not 1 to {MAX_HOSTNAME_BYTES} letters, digits, '-', '_' and '.'"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostname_is_one_word() {
        assert!(check_hostname("build-7.a_b").is_ok());
        for name in ["", "a b", "a\n10.0.0.1 b", "a#", &"x".repeat(65)] {
            assert!(check_hostname(name).is_err(), "{name:?}");
        }
    }
}
