//! Docker's names for images in registries.

use std::fmt;
use std::net::Ipv6Addr;

use super::OciDigest;

pub const DEFAULT_REGISTRY: &str = "docker.io";
const MAX_NAME_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;

/// Whether `text` has the form `[HOST[:PORT]/]NAME[:TAG][@DIGEST]`. No registry is asked.
pub fn is_reference(text: &str) -> bool {
    Reference::parse(text).is_some()
}

/// The host, and the port if there is one, of the registry that a reference names.
pub fn registry_of(text: &str) -> Option<String> {
    Reference::parse(text).map(|reference| reference.registry)
}

/// A reference with its defaults filled in.
#[derive(Debug, PartialEq)]
pub struct Reference {
    /// `HOST` or `HOST:PORT`.
    pub registry: String,
    pub repository: String,
    tag: String,
    /// It overrides the tag.
    pub digest: Option<OciDigest>,
}

impl Reference {
    pub fn parse(text: &str) -> Option<Self> {
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => (rest, Some(OciDigest::parse(digest)?)),
            None => (text, None),
        };
        let (name, tag) =
            rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((rest, "latest"));
        let (registry, path) = match name.split_once('/') {
            Some(("index.docker.io", path)) => (DEFAULT_REGISTRY, path),
            Some((first, path)) if names_host(first) => (first, path),
            _ => (DEFAULT_REGISTRY, name),
        };
        let is_image_id = OciDigest::parse(&format!("sha256:{text}")).is_some();
        let valid = is_registry(registry) && path.split('/').all(is_component) && is_tag(tag);
        let prefix = if registry == DEFAULT_REGISTRY && !path.contains('/') { "library/" } else { "" };
        (valid && name.len() <= MAX_NAME_BYTES && !is_image_id).then(|| Self {
            registry: registry.to_ascii_lowercase(),
            repository: format!("{prefix}{path}"),
            tag: tag.to_owned(),
            digest,
        })
    }

    /// The same image under `HOST[:PORT][/PATH]`, unless that is malformed.
    pub fn moved_to(&self, place: &str) -> Option<Self> {
        let text = format!("{place}/{}", self.repository);
        let (registry, repository) = text.split_once('/')?;
        (is_registry(registry) && repository.split('/').all(is_component)).then(|| Self {
            registry: registry.to_ascii_lowercase(),
            repository: repository.into(),
            tag: self.tag.clone(),
            digest: self.digest.clone(),
        })
    }

    /// Where the registry's API is.
    pub fn authority(&self) -> &str {
        if self.registry == DEFAULT_REGISTRY { "registry-1.docker.io" } else { &self.registry }
    }

    /// The digest, or else the tag.
    pub fn version(&self) -> String {
        self.digest.as_ref().map_or_else(|| self.tag.clone(), OciDigest::to_string)
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.digest.is_some() { '@' } else { ':' };
        write!(formatter, "{}/{}{separator}{}", self.registry, self.repository, self.version())
    }
}

fn names_host(first: &str) -> bool {
    first == "localhost" || first.contains(|letter| matches!(letter, '.' | ':' | 'A'..='Z'))
}

fn is_registry(text: &str) -> bool {
    let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).unwrap_or((text, "443"));
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && !port.starts_with('+') && port.parse::<u16>().is_ok()
}

/// Runs of lower-case letters and digits, joined by a dot, by one or two underscores or by dashes.
fn is_component(text: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    let is_joint = |joint: &str| matches!(joint, "." | "_" | "__") || joint.bytes().all(|byte| byte == b'-');
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.split(is_plain).all(is_joint)
}

fn is_tag(text: &str) -> bool {
    (1..=MAX_TAG_BYTES).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_filled_in_as_docker_does() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, full) in [
            ("alpine", "docker.io/library/alpine:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("some-one/a__b--c.d:V_1.0", "docker.io/some-one/a__b--c.d:V_1.0"),
            ("index.docker.io/debian:13", "docker.io/library/debian:13"),
            ("localhost/app", "localhost/app:latest"),
            ("Registry/app", "registry/app:latest"),
            ("registry.example:5000/a/b/c", "registry.example:5000/a/b/c:latest"),
            ("[::1]:5000/app:1", "[::1]:5000/app:1"),
            ("[::1]/app", "[::1]/app:latest"),
            (&format!("app:1@{digest}"), &format!("docker.io/library/app@{digest}")),
        ] {
            assert_eq!(Reference::parse(text).expect(text).to_string(), full);
        }
        assert_eq!(Reference::parse("alpine").unwrap().authority(), "registry-1.docker.io");
    }

    #[test]
    fn paths_and_malformed_names_are_not_references() {
        let listed = "/a ./a ../a a/ a//b a/../b App a: a:-b a:b:c a_ a___b a..b a.-b a@md5:00 é a?b \
                      a@sha256:0 http://a/b -a.b/c a.b:99999/c a.b:/c u@a.b/c [zz]/a";
        let long = ["g".repeat(256), format!("a:{}", "t".repeat(129)), "a".repeat(64), String::new()];
        for text in listed.split(' ').chain(long.iter().map(String::as_str)) {
            assert!(!is_reference(text), "{text}");
        }
    }
}
