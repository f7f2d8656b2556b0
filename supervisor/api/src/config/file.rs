//! Config files.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{self, Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};
use thawbox_protocol::text::printable;
use thawbox_store::IoContext;

use super::syntax::parse;
use super::{Config, Jail};
use crate::Error;

const MAX_BYTES: u64 = 1 << 20;

/// A section that is for another reader.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Unread;

impl<'de> Deserialize<'de> for Unread {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        IgnoredAny::deserialize(input).map(|_| Self)
    }
}

impl Config {
    /// Reads a YAML or JSON file. A relative path in it starts from the file's folder, and `~` is the home folder.
    pub fn load(path: &Path) -> Result<Self, Error> {
        as_written_in(read_file(path)?, path)
    }
}

fn invalid(file: &Path, cause: &str) -> Error {
    Error::Invalid(printable(&format!("{}: {cause}", file.display())))
}

/// A path can arrive with no shell on its way, as from an MCP client's settings.
pub(super) fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

/// A path that means the same in any working folder.
pub(super) fn locate(path: &Path) -> Result<PathBuf, Error> {
    Ok(path::absolute(expand_home(path)).io_context("locate", path)?)
}

/// Windows tools write a byte-order mark, and some of them UTF-16.
fn decode(bytes: &[u8]) -> Option<String> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok(),
        _ => None,
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

/// Reads a config file as another type, for the sections that are not about a sandbox.
pub fn read_file<T: DeserializeOwned + Default>(path: &Path) -> Result<T, Error> {
    parse(&read_text(path)?).map_err(|cause| invalid(path, &cause))
}

/// Reads a file that a person has written, however it was saved.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    File::open(expand_home(path))
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .io_context("read", path)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(invalid(path, "it may have at most 1 MiB"));
    }
    decode(&bytes).ok_or_else(|| invalid(path, "it is in an unknown encoding: save it as UTF-8"))
}

/// Resolves the paths of settings that come from `file`, and refuses what no file may say.
pub fn as_written_in(mut config: Config, file: &Path) -> Result<Config, Error> {
    // A guest may be able to edit the file.
    if config.allow_sensitive == Some(true) {
        return Err(invalid(file, "allow_sensitive cannot be set in a file: pass --allow-sensitive"));
    }
    if config.jail == Some(Jail::Off) {
        return Err(invalid(file, "the jail cannot be turned off in a file: pass --jail off"));
    }
    let sources = config.volumes.iter_mut().map(|volume| &mut volume.source);
    let files = [&mut config.kernel, &mut config.console].into_iter().flatten();
    for setting in files.chain(sources).chain(&mut config.network.roots) {
        *setting = resolve_path(setting, file);
    }
    Ok(config)
}

/// What `path` means in a config file.
pub fn resolve_path(path: &Path, file: &Path) -> PathBuf {
    let path = expand_home(path);
    let file = expand_home(file);
    // A stream has no folder of its own, and an empty path must not come to mean one.
    let is_stream = ["/dev/stdin", "/dev/fd", "/proc/self/fd"].iter().any(|name| file.starts_with(name));
    match file.parent() {
        Some(folder) if !is_stream && !path.as_os_str().is_empty() => folder.join(path),
        _ => path,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{OrNone, Size};

    #[test]
    fn yaml_and_json_mean_the_same_however_they_are_saved() {
        let yaml = "cpus: 2\nmemory: 1 GiB\nlease: none\nsudo: false\n";
        let expected = Config {
            cpus: Some(2),
            memory: Some(Size(1 << 30)),
            lease: Some(OrNone(None)),
            sudo: Some(false),
            ..Config::default()
        };
        let windows = format!("\u{feff}{}", yaml.replace('\n', "\r\n"));
        let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let json = r#"{"cpus": 2, "memory": 1073741824, "lease": "none", "sudo": false}"#;
        for bytes in [yaml.as_bytes(), windows.as_bytes(), &wide, json.as_bytes()] {
            assert_eq!(parse::<Config>(&decode(bytes).unwrap()).unwrap(), expected);
        }
    }

    #[test]
    fn paths_start_from_the_files_folder() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sandbox.yaml");
        std::fs::write(&path, "kernel: build/my linux\nconsole: ~/console.log\n").unwrap();
        let config = Config::load(&path).unwrap();
        assert_eq!(config.kernel.unwrap(), folder.path().join("build/my linux"));
        assert_eq!(config.console.unwrap(), env::home_dir().unwrap().join("console.log"));
        for (path, file, meant) in [
            ("a", "/dev/stdin", "a"),
            ("a", "/dev/fd/63", "a"),
            ("a", "/proc/self/fd/11", "a"),
            ("", "/b/c.yaml", ""),
        ] {
            assert_eq!(resolve_path(Path::new(path), Path::new(file)), Path::new(meant), "{file}");
        }
    }

    #[test]
    fn a_tilde_that_no_shell_has_expanded_is_the_home_folder() {
        let home = env::home_dir().unwrap();
        let volumes = vec!["~:/home/me".parse().unwrap()];
        let config =
            Config { volumes, console: Some("~/log".into()), ..Config::default() }.checked().unwrap();
        assert_eq!(config.volumes[0].source, home.canonicalize().unwrap());
        assert_eq!(config.console.unwrap(), home.join("log"));
        assert_eq!(resolve_path(Path::new("a"), Path::new("~/b.yaml")), home.join("a"));
        assert_eq!(expand_home(Path::new("./~")), Path::new("./~"));
    }
}
