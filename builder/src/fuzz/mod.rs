//! Fuzz harnesses for what a build reads. None of them starts a VM or opens a file.

mod dockerfile;
mod ignore;
mod output;
mod steps;

pub use dockerfile::{dockerfile, words};
pub use ignore::ignore_rules;
pub use output::masked_output;
pub use steps::api_steps;
