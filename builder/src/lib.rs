//! Builds templates. Every step runs in a microVM, and the result is a snapshot with its servers running.
//!
//! A [`Recipe`] comes from a Dockerfile or from E2B's API. After each step that changes files, the disk alone is
//! saved, and is that step's entry in the cache. The last disk is booted afresh, so nothing that a step had in
//! memory, such as a secret, is in the template.

mod base;
mod build;
mod built_in;
pub mod code_interpreter;
mod context;
mod copy;
mod dockerfile;
pub mod e2b;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod ignore;
mod log;
mod machine;
mod recipe;
mod run;
mod stage;
pub mod start;
mod word;

pub use base::Base;
pub use build::{Build, DEFAULT_CACHE_BYTES};
pub use built_in::{BROWSER, BuiltIn};
pub use context::Context;
pub use log::{Failure, Line, Log};
pub use recipe::{Place, Recipe};
use thawbox_api::Error;

fn invalid(problem: impl ToString) -> Error {
    Error::Invalid(problem.to_string())
}

/// A file's text, with a line feed at the end of each line.
fn text_of(file: &[u8]) -> String {
    let text = encoding_rs::UTF_8.decode(file).0;
    if text.contains('\n') { text.into() } else { text.replace('\r', "\n") }
}

fn owned(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| (*text).to_owned()).collect()
}
