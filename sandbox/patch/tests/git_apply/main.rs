//! Patches are judged by what the real `git apply` makes of them.

mod commits;
mod harness;
mod left_out;
mod originals;
mod refusals;
mod round_trips;
