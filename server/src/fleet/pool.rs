//! Guests that are restored ahead of their use. One that has been taken never comes back.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use thawbox_sandbox::serving::Spare;
use thawbox_sandbox::{Accel, Config, Error, Host};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::{lock, log};

/// How often the guests are looked at, in case one has died.
const INSPECTION: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// The emulated host has one CPU, which the first command of a sandbox should have to itself.
const HEAD_START: Duration = Duration::from_millis(500);

pub struct Pool {
    template: String,
    config: Config,
    size: usize,
    spares: Mutex<VecDeque<Spare>>,
    taken: Notify,
}

impl Pool {
    pub fn new(template: &str, config: Config, size: usize) -> Self {
        Self { template: template.into(), config, size, spares: Mutex::default(), taken: Notify::new() }
    }

    pub fn len(&self) -> usize {
        lock(&self.spares).len()
    }

    pub fn has_one_for(&self, config: &Config) -> bool {
        lock(&self.spares).iter().any(|spare| spare.fits(config))
    }

    pub fn take(&self, host: &Host, config: &Config) -> Option<Spare> {
        let mut spares = lock(&self.spares);
        let place = spares.iter().position(|spare| spare.fits(config) && spare.is_sound(host))?;
        self.taken.notify_one();
        spares.remove(place)
    }

    pub async fn fill(&self, host: &Host) -> Result<(), Error> {
        lock(&self.spares).retain(|spare| spare.is_sound(host));
        while self.len() < self.size {
            let spare = Spare::start(host, &self.config).await?;
            lock(&self.spares).push_back(spare);
        }
        Ok(())
    }

    pub async fn keep_full(&self, host: &Host) -> Infallible {
        loop {
            let is_taken = timeout(INSPECTION, self.taken.notified()).await.is_ok();
            if is_taken && self.config.accel == Some(Accel::Emulated) {
                sleep(HEAD_START).await;
            }
            if let Err(error) = self.fill(host).await {
                log::error("pool_short", json!({ "template": self.template, "error": error.to_string() }));
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    pub async fn empty(&self) {
        let spares = std::mem::take(&mut *lock(&self.spares));
        join_all(spares.into_iter().map(Spare::stop)).await;
    }
}
