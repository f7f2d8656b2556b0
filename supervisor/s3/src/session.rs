//! Short-lived credentials from STS, for one scope.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use serde::Deserialize;
use ureq::http::Method;

use crate::service::{S3Request, encode_query, parse};
use crate::{Error, Scope, Service, lock};

/// The shortest that STS allows.
const LIFETIME_SECONDS: &str = "900";
/// Credentials that expire sooner than this are renewed.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// How long to wait after a failed renewal, while the old credentials still work.
const RENEWAL_RETRY_DELAY: Duration = Duration::from_secs(60);

/// A role to assume.
#[derive(Clone, Debug)]
pub struct Role {
    /// Its ARN.
    pub arn: String,
    /// What the store's logs call the session.
    pub session_name: String,
}

pub(crate) struct Session {
    role: Role,
    scope: Scope,
    /// The credentials, and the time at which to renew them.
    current: Mutex<Option<(Credentials, SystemTime)>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AssumeRoleResponse {
    assume_role_result: AssumeRoleResult,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AssumeRoleResult {
    credentials: StsCredentials,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StsCredentials {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

impl Session {
    pub fn new(role: Role, scope: Scope) -> Self {
        Self { role, scope, current: Mutex::default() }
    }

    pub fn credentials(&self, service: &Service) -> Result<Credentials, Error> {
        let mut current = lock(&self.current);
        if let Some((known, _)) = current.as_ref().filter(|(_, due)| SystemTime::now() < *due) {
            return Ok(known.clone());
        }
        let end = |credentials: &Credentials| credentials.expiry().unwrap_or(SystemTime::UNIX_EPOCH);
        let (credentials, due) = match (self.assume(service), current.take(), SystemTime::now()) {
            (Ok(new), _, _) => (new.clone(), end(&new) - RENEWAL_MARGIN),
            (Err(error), Some((old, _)), now) if now < end(&old) => {
                tracing::warn!(%error, role = self.role.arn, "cannot renew S3 credentials; using the old ones");
                (old.clone(), end(&old).min(now + RENEWAL_RETRY_DELAY))
            }
            (Err(cause), ..) => {
                return Err(Error::Role { role: self.role.arn.clone(), cause: Box::new(cause) });
            }
        };
        Ok(current.insert((credentials, due)).0.clone())
    }

    /// Discards the credentials, for when the store rejects them before their expiry.
    pub fn invalidate(&self) {
        *lock(&self.current) = None;
    }

    fn assume(&self, service: &Service) -> Result<Credentials, Error> {
        let partition = self.role.arn.split(':').nth(1).filter(|field| field.starts_with("aws"));
        let form = encode_query(&[
            ("Action", "AssumeRole"),
            ("Version", "2011-06-15"),
            ("RoleArn", &self.role.arn),
            ("RoleSessionName", &self.role.session_name),
            ("DurationSeconds", LIFETIME_SECONDS),
            ("Policy", &self.scope.policy(partition.unwrap_or("aws"))),
            ("Tags.member.1.Key", "S3Prefix"),
            ("Tags.member.1.Value", self.scope.tag()),
        ]);
        let headers = vec![("content-type", "application/x-www-form-urlencoded".into())];
        let call =
            S3Request { headers, body: form.as_bytes(), ..S3Request::new(Method::POST, service.sts_url()) };
        let response = service.send("sts", &call, &service.credentials.load()?)?;
        let what = "answer to AssumeRole";
        let StsCredentials { access_key_id, secret_access_key, session_token, expiration } =
            parse::<AssumeRoleResponse>(response.body(), what)?.assume_role_result.credentials;
        let end = humantime::parse_rfc3339(&expiration).or(Err(Error::Malformed(what)))?;
        Ok(Credentials::new(access_key_id, secret_access_key, Some(session_token), Some(end), "sts"))
    }
}
