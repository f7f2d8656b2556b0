//! Keeps credentials, and renews them before they expire.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use serde::{Deserialize, Serialize};

use crate::{Error, lock};

/// Credentials are renewed this long before their end, or halfway if that is later.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// How long to wait after a failed renewal, while the old credentials still work.
const RETRY_DELAY: Duration = Duration::from_secs(60);
/// For a session token that does not say when it ends. Some other program rewrites its file.
const UNDATED_TOKEN_LIFETIME: Duration = Duration::from_secs(5);
const ACCESS_KEY_LIFETIME: Duration = Duration::from_secs(900);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct CredentialCache {
    current: Mutex<Option<Cached>>,
    /// Held during a renewal, so that `current` is never locked for long.
    #[serde(skip)]
    renewing: Mutex<()>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Cached {
    id: String,
    secret: String,
    token: Option<String>,
    expiry: Option<SystemTime>,
    renewal: SystemTime,
}

impl Cached {
    fn new(credentials: &Credentials, now: SystemTime) -> Self {
        let token = credentials.session_token().filter(|token| !token.is_empty()).map(Into::into);
        let renewal = match (credentials.expiry(), &token) {
            (Some(end), _) => end - RENEWAL_MARGIN.min(end.duration_since(now).unwrap_or_default() / 2),
            (None, Some(_)) => now + UNDATED_TOKEN_LIFETIME,
            (None, None) => now + ACCESS_KEY_LIFETIME,
        };
        let [id, secret] = [credentials.access_key_id(), credentials.secret_access_key()].map(Into::into);
        Self { id, secret, token, expiry: credentials.expiry(), renewal }
    }

    fn into_credentials(self) -> Credentials {
        Credentials::new(self.id, self.secret, self.token, self.expiry, "cache")
    }
}

impl CredentialCache {
    /// The credentials, unless they are due to be renewed.
    pub fn fresh(&self) -> Option<Credentials> {
        lock(&self.current)
            .clone()
            .filter(|cached| SystemTime::now() < cached.renewal)
            .map(Cached::into_credentials)
    }

    /// The credentials for as long as requests may use them, which is also during their renewal.
    pub fn unexpired(&self) -> Option<Credentials> {
        let is_valid = |cached: &Cached| SystemTime::now() < cached.expiry.unwrap_or(cached.renewal);
        lock(&self.current).clone().filter(is_valid).map(Cached::into_credentials)
    }

    /// The credentials, from `fetch` if they are due to be renewed.
    pub fn get(&self, fetch: impl FnOnce() -> Result<Credentials, Error>) -> Result<Credentials, Error> {
        let _renewing = match (self.renewing.try_lock(), self.unexpired()) {
            (Ok(turn), _) => turn,
            // A renewal can hang, and holds up only its own request.
            (Err(_), Some(credentials)) => return Ok(credentials),
            (Err(_), None) => lock(&self.renewing),
        };
        if let Some(credentials) = self.fresh() {
            return Ok(credentials);
        }
        let fetched = fetch();
        let now = SystemTime::now();
        let mut current = lock(&self.current);
        let renewed = match (fetched, current.take()) {
            (Ok(new), _) => Cached::new(&new, now),
            (Err(error), Some(old @ Cached { expiry: Some(end), .. })) if now < end => {
                tracing::warn!(%error, "cannot renew S3 credentials; using the old ones");
                Cached { renewal: end.min(now + RETRY_DELAY), ..old }
            }
            (Err(error), _) => return Err(error),
        };
        Ok(current.insert(renewed).clone().into_credentials())
    }

    /// Discards the credentials, and returns whether there were any.
    pub fn invalidate(&self) -> bool {
        lock(&self.current).take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ending_in(seconds: u64) -> Credentials {
        let end = SystemTime::now() + Duration::from_secs(seconds);
        Credentials::new(seconds.to_string(), "secret", Some("token".into()), Some(end), "test")
    }

    #[test]
    fn credentials_are_renewed_early_and_outlast_a_renewal_that_fails() {
        let margin = |credentials: Credentials| {
            let cached = Cached::new(&credentials, SystemTime::now());
            cached.expiry.unwrap().duration_since(cached.renewal).unwrap()
        };
        assert_eq!(margin(ending_in(3600)), RENEWAL_MARGIN);
        assert!(margin(ending_in(200)) <= Duration::from_secs(100));

        let cache = CredentialCache::default();
        let get =
            |fetched| cache.get(|| fetched).map(|credentials| credentials.access_key_id().to_owned()).ok();
        let make_due = || lock(&cache.current).as_mut().unwrap().renewal = SystemTime::UNIX_EPOCH;
        assert_eq!(
            [get(Ok(ending_in(900))), get(Ok(ending_in(901)))],
            [Some("900".into()), Some("900".into())]
        );
        make_due();
        assert_eq!(get(Err(Error::Unsignable)), Some("900".into()));
        make_due();
        let slow_renewal = || {
            assert_eq!(get(Err(Error::Unsignable)), Some("900".into()));
            Ok(ending_in(902))
        };
        assert_eq!(cache.get(slow_renewal).unwrap().access_key_id(), "902");
        make_due();
        assert_eq!(get(Ok(ending_in(0))), Some("0".into()));
        assert_eq!(get(Err(Error::Unsignable)), None);
    }
}
