//! The operator's own credentials. No metadata service is ever asked.

use std::collections::BTreeMap;
use std::path::{self, Path};
use std::{env, fs, io};

use aws_credential_types::Credentials;
use configparser::ini::Ini;
use serde::{Deserialize, Serialize};
use thawbox_protocol::monitor::HostPath;

use crate::Error;

const VARIABLES: [&str; 4] =
    ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"];

/// Where the operator's credentials come from. It can be sent to a process that has none in its environment.
#[derive(Clone, Serialize, Deserialize)]
pub struct CredentialSource {
    variables: BTreeMap<String, String>,
    file: Option<HostPath>,
}

impl CredentialSource {
    /// The source that this process's environment names.
    pub fn from_env() -> Self {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let default = || Some(env::home_dir()?.join(".aws/credentials"));
        let file = variable("AWS_SHARED_CREDENTIALS_FILE").and_then(|file| path::absolute(file).ok());
        Self {
            variables: VARIABLES
                .into_iter()
                .filter_map(|name| Some((name.into(), variable(name)?)))
                .collect(),
            file: file.or_else(default).map(|file| file.as_path().into()),
        }
    }

    /// Fails unless it has credentials. It makes no request.
    pub fn check(&self) -> Result<(), Error> {
        self.load().map(drop)
    }

    /// The parts of the credentials that no log may show.
    pub fn secret_values(&self) -> Vec<String> {
        let Ok(own) = self.load() else { return Vec::new() };
        [Some(own.secret_access_key()), own.session_token()].into_iter().flatten().map(Into::into).collect()
    }

    /// From the variables, or else from the shared file, which may have been renewed since the last call.
    pub(crate) fn load(&self) -> Result<Credentials, Error> {
        if let Some(credentials) = assemble(|name| self.variables.get(name).cloned()) {
            return Ok(credentials);
        }
        let profile = self.variables.get("AWS_PROFILE").map_or("default", String::as_str);
        let read = |path: &Path| {
            from_file(path, profile).map_err(|cause| Error::CredentialsFile(path.into(), cause))
        };
        let found = self.file.as_ref().map(|path| read(path.as_ref())).transpose()?;
        found.flatten().ok_or_else(|| Error::NoCredentials(profile.into()))
    }
}

fn from_file(path: &Path, profile: &str) -> io::Result<Option<Credentials>> {
    let text = match fs::read_to_string(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text?,
    };
    let mut parser = Ini::new_cs();
    // A secret may hold a `#` or a `;`.
    parser.set_inline_comment_symbols(Some(&[]));
    // Its errors name a line, and quote nothing.
    let profiles = parser.read(text.trim_start_matches('\u{feff}').into()).map_err(io::Error::other)?;
    Ok(assemble(|name| {
        let (_, value) = profiles.get(profile)?.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        value.clone().filter(|value| !value.is_empty())
    }))
}

fn assemble(value: impl Fn(&str) -> Option<String>) -> Option<Credentials> {
    let (id, secret) = (value("AWS_ACCESS_KEY_ID")?, value("AWS_SECRET_ACCESS_KEY")?);
    Some(Credentials::new(id, secret, value("AWS_SESSION_TOKEN"), None, "operator"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shared_file_is_read_as_people_save_it_and_a_mistake_is_located() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read =
            |text: &str, profile| fs::write(&file, text).and_then(|()| from_file(file.path(), profile));
        let text = "\u{feff}[work]\r\n# old\r\nAWS_ACCESS_KEY_ID=id\r\naws_secret_access_key = a#b;c=\r\n\
                    aws_session_token =\r\n";
        let found = read(text, "work").unwrap().unwrap();
        assert_eq!(
            (found.access_key_id(), found.secret_access_key(), found.session_token()),
            ("id", "a#b;c=", None)
        );
        assert!(read(text, "Work").unwrap().is_none());
        let error = read("[work]\n[hunter2\n", "work").unwrap_err().to_string();
        assert!(error.starts_with("line 2") && !error.contains("hunter2"), "{error}");
    }
}
