//! The operator's own credentials. No metadata service is ever asked.

use std::env;
use std::path::PathBuf;

use aws_credential_types::Credentials;
use ini::Ini;

use crate::Error;

/// Fails unless this process has credentials. It makes no request.
pub fn check_credentials() -> Result<(), Error> {
    load().map(drop)
}

/// The parts of this process's credentials that no log may show.
pub fn secret_values() -> Vec<String> {
    let parts = |own: Credentials| {
        [Some(own.secret_access_key()), own.session_token()].map(|part| part.map(str::to_owned))
    };
    load().into_iter().flat_map(parts).flatten().collect()
}

/// From the environment, or else from the shared file, which may have been renewed since the last call.
pub fn load() -> Result<Credentials, Error> {
    let profile = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
    let from_file = || {
        let default = || Some(env::home_dir()?.join(".aws/credentials"));
        let path = variable("AWS_SHARED_CREDENTIALS_FILE").map(PathBuf::from).or_else(default)?;
        let file = Ini::load_from_file_noescape(path).ok()?;
        let section = file.section(Some(profile.as_str()))?;
        assemble(|name| section.get(name.to_ascii_lowercase()).map(str::to_owned))
    };
    assemble(variable).or_else(from_file).ok_or(Error::NoCredentials(profile))
}

fn assemble(value: impl Fn(&str) -> Option<String>) -> Option<Credentials> {
    let (id, secret) = (value("AWS_ACCESS_KEY_ID")?, value("AWS_SECRET_ACCESS_KEY")?);
    Some(Credentials::new(id, secret, value("AWS_SESSION_TOKEN"), None, "operator"))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
