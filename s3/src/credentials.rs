//! The operator's own credentials. No metadata service is ever asked.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use aws_credential_types::Credentials;
use configparser::ini::Ini;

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
    if let Some(credentials) = assemble(variable) {
        return Ok(credentials);
    }
    let profile = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
    let default = || Some(env::home_dir()?.join(".aws/credentials"));
    let path = variable("AWS_SHARED_CREDENTIALS_FILE").map(PathBuf::from).or_else(default);
    let read =
        |path: PathBuf| from_file(&path, &profile).map_err(|cause| Error::CredentialsFile(path, cause));
    path.map(read).transpose()?.flatten().ok_or(Error::NoCredentials(profile))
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

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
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
