//! Finds out whether the S3 store can be used. That also keeps the operator's credentials fresh for new sandboxes.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use thawbox_api::Error;
use thawbox_api::config::{S3, s3};
use thawbox_protocol::lock;
use thawbox_s3::{CredentialSource, Gateway};
use tokio::task::spawn_blocking;
use tracing::{error, info};

const INTERVAL: Duration = Duration::from_secs(10);

pub struct StoreHealth {
    /// `None` if sandboxes get no mounts.
    gateway: Option<Arc<Gateway>>,
    /// `None` until the first check has ended.
    is_usable: Mutex<Option<bool>>,
}

impl StoreHealth {
    /// For a sandbox's `store`.
    pub fn new(store: &S3) -> Result<Self, Error> {
        let gateway =
            || s3::gateway(store, "readyz", CredentialSource::from_env(), Arc::new(|_| {})).map(Arc::new);
        Ok(Self {
            gateway: (!store.mounts.is_empty()).then(gateway).transpose()?,
            is_usable: Mutex::default(),
        })
    }

    pub fn not_ready_reason(&self) -> Option<&'static str> {
        match *lock(&self.is_usable) {
            None => self.gateway.is_some().then_some("the S3 store has not answered yet"),
            Some(false) => Some("the S3 store cannot be used: the server's log has the cause"),
            Some(true) => None,
        }
    }

    pub async fn watch(&self) -> Infallible {
        let Some(gateway) = &self.gateway else { return std::future::pending().await };
        loop {
            let gateway = Arc::clone(gateway);
            let check = move || CredentialSource::from_env().check().and_then(|()| gateway.check());
            let outcome = spawn_blocking(check).await.expect("a check does not panic");
            let was_usable = lock(&self.is_usable).replace(outcome.is_ok());
            match (outcome, was_usable) {
                (Err(error), None | Some(true)) => error!(%error, "store_unusable"),
                (Ok(()), Some(false)) => info!("store_usable"),
                _ => {}
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }
}
