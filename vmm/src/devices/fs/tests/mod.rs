//! Raw FUSE requests against scratch folders, as a faulty or hostile kernel would send them.

mod activity;
mod confinement;
pub mod fuzz;
mod garbage;
mod guest;
mod locks;
mod privileges;
mod quota;
mod rules;
mod saving;
mod scale;
mod scratch;
