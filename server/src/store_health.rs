//! Finds out whether the S3 store can be used. That also keeps the operator's credentials fresh for new sandboxes.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use thawbox_api::Error;
use thawbox_api::config::{S3, s3};
use thawbox_protocol::lock;
use thawbox_s3::CredentialSource;
use tokio::task::spawn_blocking;
use tracing::{error, info};

const INTERVAL: Duration = Duration::from_secs(10);

/// It blocks, and its error is for the log.
type Check = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

#[derive(Default)]
pub struct StoreHealth {
    checks: Mutex<Vec<Check>>,
    /// `None` until the first checks have ended.
    is_usable: Mutex<Option<bool>>,
}

impl StoreHealth {
    /// For a sandbox's `store`.
    pub fn new(store: &S3) -> Result<Self, Error> {
        let health = Self::default();
        if !store.mounts.is_empty() {
            let gateway = s3::gateway(store, "readyz", CredentialSource::from_env(), Arc::new(|_| {}))?;
            health.add(move || CredentialSource::from_env().check().and_then(|()| gateway.check()));
        }
        Ok(health)
    }

    /// Adds another use of S3, before [`Self::watch`].
    pub fn add<E: ToString>(&self, check: impl Fn() -> Result<(), E> + Send + Sync + 'static) {
        lock(&self.checks).push(Arc::new(move || check().map_err(|error| error.to_string())));
    }

    /// `None` if S3 is not used, or has not answered yet.
    pub fn is_usable(&self) -> Option<bool> {
        *lock(&self.is_usable)
    }

    pub fn not_ready_reason(&self) -> Option<&'static str> {
        match *lock(&self.is_usable) {
            None => (!lock(&self.checks).is_empty()).then_some("the S3 store has not answered yet"),
            Some(false) => Some("the S3 store cannot be used: the server's log has the cause"),
            Some(true) => None,
        }
    }

    pub async fn watch(&self) -> Infallible {
        let checks = lock(&self.checks).clone();
        if checks.is_empty() {
            return std::future::pending().await;
        }
        loop {
            let checks = checks.clone();
            let outcome = spawn_blocking(move || checks.iter().try_for_each(|check| check()));
            let outcome = outcome.await.expect("a check does not panic");
            let was_usable = lock(&self.is_usable).replace(outcome.is_ok());
            match (outcome, was_usable) {
                (Err(error), None | Some(true)) => error!(error, "store_unusable"),
                (Ok(()), Some(false)) => info!("store_usable"),
                _ => {}
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }
}
