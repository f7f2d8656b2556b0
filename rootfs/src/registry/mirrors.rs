//! The mirrors that are tried before a registry.

use std::env;

use super::RegistryError;
use crate::oci::Reference;

/// Holds `[REGISTRY=]HOST[:PORT][/PATH]` for each mirror, with commas between them. The default registry is Docker Hub.
pub const MIRRORS_VARIABLE: &str = "THAWBOX_REGISTRY_MIRRORS";

/// What `reference` is called at each of its mirrors.
pub fn mirrors_of(reference: &Reference) -> Result<Vec<Reference>, RegistryError> {
    in_list(&env::var_os(MIRRORS_VARIABLE).unwrap_or_default().to_string_lossy(), reference)
}

fn in_list(list: &str, reference: &Reference) -> Result<Vec<Reference>, RegistryError> {
    let mut mirrors = Vec::new();
    for entry in list.split([',', ' ']).filter(|entry| !entry.is_empty()) {
        let (registry, mirror) = entry.split_once('=').unwrap_or(("docker.io", entry));
        // As Docker's `registry-mirrors` has it.
        let mirror = mirror.strip_prefix("https://").unwrap_or(mirror).trim_end_matches('/');
        let [Some(original), Some(copy)] = [registry, mirror].map(|place| reference.moved_to(place)) else {
            return Err(RegistryError::BadMirror(entry.rsplit('@').next().unwrap_or_default().into()));
        };
        mirrors.extend((original.registry == reference.registry).then_some(copy));
    }
    Ok(mirrors)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_serves_only_its_registry_and_a_mistake_is_named() {
        let list = "https://hub.example/, ghcr.io=cache.example:5000/ghcr,docker.io=cache/hub";
        let names = |text| {
            Vec::from_iter(
                in_list(list, &Reference::parse(text).unwrap()).unwrap().iter().map(ToString::to_string),
            )
        };
        assert_eq!(names("alpine:3"), ["hub.example/library/alpine:3", "cache/hub/library/alpine:3"]);
        assert_eq!(names("ghcr.io/a/b"), ["cache.example:5000/ghcr/a/b:latest"]);
        assert_eq!(names("quay.io/a/b"), [""; 0]);
        for list in ["http://hub.example", "=hub.example", "ghcr.io=", "me:hunter2@hub.example"] {
            let error = in_list(list, &Reference::parse("alpine").unwrap()).unwrap_err().to_string();
            assert!(error.starts_with(MIRRORS_VARIABLE) && !error.contains("hunter2"), "{error}");
        }
    }
}
