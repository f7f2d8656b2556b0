//! The folder that a build copies files from, without what its `.dockerignore` leaves out.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use thawbox_api::Error;
use thawbox_copy::{Choice, Match, PackOptions};
use thawbox_store::IoContext;

use crate::ignore::IgnoreRules;
use crate::{invalid, text_of};

const IGNORE_FILE: &str = ".dockerignore";

/// A build's context.
#[derive(Clone)]
pub struct Context {
    root: PathBuf,
    rules: IgnoreRules,
}

impl Context {
    /// The files in `folder`. A file named as `dockerfile` plus `.dockerignore` takes the place of the folder's own.
    pub fn open(folder: &Path, dockerfile: &Path) -> Result<Self, Error> {
        let root = folder.canonicalize().io_context("open the context", folder)?;
        if !root.is_dir() {
            return Err(invalid(format!(
                "the context {folder:?} is not a folder; name a Dockerfile with -f"
            )));
        }
        let mut own = dockerfile.as_os_str().to_owned();
        own.push(IGNORE_FILE);
        let Some(path) =
            [own.into(), root.join(IGNORE_FILE)].into_iter().find(|path: &PathBuf| path.exists())
        else {
            return Ok(Self { root, rules: IgnoreRules::default() });
        };
        let bytes = fs::read(&path).io_context("read", &path)?;
        let rules = IgnoreRules::parse(&text_of(&bytes));
        Ok(Self { root, rules: rules.map_err(|problem| invalid(format!("{path:?}, {problem}")))? })
    }

    pub(crate) fn find(&self, source: &str) -> io::Result<Vec<Match>> {
        thawbox_copy::find(&self.root, source, &|path, file| self.choose(path, file))
    }

    pub(crate) fn pack(
        &self,
        matches: &[Match],
        output: impl Write,
        summary: &mut dyn Write,
    ) -> io::Result<()> {
        let choose = &|path: &Path, file: &Metadata| self.choose(path, file);
        PackOptions { root: &self.root, choose, keeps_owners: false }.pack(matches, output, summary)
    }

    pub(crate) fn path_of(&self, found: &Match) -> PathBuf {
        self.root.join(&found.path)
    }

    fn choose(&self, path: &Path, file: &Metadata) -> Choice {
        self.rules.choose(path, file.is_dir())
    }
}
