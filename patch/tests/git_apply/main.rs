//! Patches are judged by what the real `git apply` makes of them.

mod harness;
mod left_out;
mod refusals;
mod round_trips;
