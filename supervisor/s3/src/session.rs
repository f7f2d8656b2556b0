//! Short-lived credentials from STS, for one scope.

use aws_credential_types::Credentials;
use serde::Deserialize;
use ureq::http::{Method, Response};

use crate::credentials::CredentialCache;
use crate::response::parse;
use crate::service::{S3Request, encode_query};
use crate::{Error, Scope, Service};

/// The shortest that STS allows.
const LIFETIME_SECONDS: &str = "900";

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
    cache: CredentialCache,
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
        Self { role, scope, cache: CredentialCache::default() }
    }

    /// Sends a request with its credentials, and gets new ones if the store rejects those before their expiry.
    pub fn send(&self, service: &Service, call: &S3Request) -> Result<Response<Vec<u8>>, Error> {
        match service.send(call, &self.credentials(service)?) {
            Err(error) if error.rejects_credentials() => {
                self.cache.invalidate();
                service.send(call, &self.credentials(service)?)
            }
            outcome => outcome,
        }
    }

    pub fn credentials(&self, service: &Service) -> Result<Credentials, Error> {
        let failed = |cause| Error::Role { role: self.role.arn.clone(), cause: Box::new(cause) };
        self.cache.get(|| self.assume(service).map_err(failed))
    }

    fn assume(&self, service: &Service) -> Result<Credentials, Error> {
        let partition = self.role.arn.split(':').nth(1).filter(|field| field.starts_with("aws"));
        let policy = self.scope.policy(partition.unwrap_or("aws"), service.settings.endpoints.is_aws());
        let mut fields = vec![
            ("Action", "AssumeRole"),
            ("Version", "2011-06-15"),
            ("RoleArn", &self.role.arn),
            ("RoleSessionName", &self.role.session_name),
            ("DurationSeconds", LIFETIME_SECONDS),
            ("Policy", &policy),
            ("Tags.member.1.Key", "S3Prefix"),
            ("Tags.member.1.Value", self.scope.tag()),
        ];
        fields.extend(service.settings.external_id.as_deref().map(|id| ("ExternalId", id)));
        let form = encode_query(&fields);
        let call = S3Request { body: form.as_bytes(), ..S3Request::new(None, Method::POST, "/".into()) };
        let response = service.send_as_operator(
            &call.with_headers([("content-type", "application/x-www-form-urlencoded".into())]),
        )?;
        let what = "answer to AssumeRole";
        let StsCredentials { access_key_id, secret_access_key, session_token, expiration } =
            parse::<AssumeRoleResponse>(response.body(), what)?.assume_role_result.credentials;
        let end = humantime::parse_rfc3339(&expiration).or(Err(Error::Malformed(what)))?;
        Ok(Credentials::new(access_key_id, secret_access_key, Some(session_token), Some(end), "sts"))
    }
}
