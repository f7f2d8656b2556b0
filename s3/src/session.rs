//! Short-lived credentials from STS, for one scope.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use serde::Deserialize;
use ureq::http::Method;

use crate::service::{Call, encode_query, parse};
use crate::{Error, Scope, Service, credentials, lock};

/// The shortest that STS allows.
const LIFETIME_SECONDS: &str = "900";
/// Credentials that end sooner than this are renewed.
const MARGIN: Duration = Duration::from_secs(300);
/// After a renewal has failed, credentials that still work are used for this long before the next.
const RESPITE: Duration = Duration::from_secs(60);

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
    /// With when they are to be renewed.
    current: Mutex<Option<(Credentials, SystemTime)>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    assume_role_result: Outcome,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Outcome {
    credentials: Issued,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Issued {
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
            (Ok(new), _, _) => (new.clone(), end(&new) - MARGIN),
            (Err(_), Some((old, _)), now) if now < end(&old) => (old.clone(), end(&old).min(now + RESPITE)),
            (Err(cause), ..) => {
                return Err(Error::Role { role: self.role.arn.clone(), cause: Box::new(cause) });
            }
        };
        Ok(current.insert((credentials, due)).0.clone())
    }

    /// For when the store says that the credentials have ended early.
    pub fn forget(&self) {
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
        let call = Call { headers, body: form.as_bytes(), ..Call::new(Method::POST, service.sts_url()) };
        let response = service.send("sts", &call, &credentials::load()?)?;
        let what = "answer to AssumeRole";
        let Issued { access_key_id, secret_access_key, session_token, expiration } =
            parse::<Answer>(response.body(), what)?.assume_role_result.credentials;
        let end = humantime::parse_rfc3339(&expiration).or(Err(Error::Malformed(what)))?;
        Ok(Credentials::new(access_key_id, secret_access_key, Some(session_token), Some(end), "sts"))
    }
}
