//! The host's side of a test.

use std::ops::Deref;
use std::path::Path;

use thawbox_protocol::monitor::{HostPath, Share};

/// A scratch folder whose parts can be shared.
pub struct Scratch(pub thawbox_fuzz_kit::Scratch);

impl Scratch {
    /// A path that ends in a slash is a folder. Each file holds its own path.
    pub fn with(paths: &[&str]) -> Self {
        Self::within(&std::env::temp_dir(), paths)
    }

    pub fn within(base: &Path, paths: &[&str]) -> Self {
        Self(thawbox_fuzz_kit::Scratch::within(&base.canonicalize().unwrap(), paths))
    }

    /// A writable share with no limits, which has its folder's name.
    pub fn share(&self, name: &str) -> Share {
        let (name, folder) = (name.into(), self.path(name).as_path().into());
        Share { name, folder, file: None, writable: true, quota: None, hidden: vec![], read_only: vec![] }
    }
}

impl Deref for Scratch {
    type Target = thawbox_fuzz_kit::Scratch;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

pub fn paths(texts: &[&str]) -> Vec<HostPath> {
    texts.iter().map(|text| Path::new(text).into()).collect()
}
