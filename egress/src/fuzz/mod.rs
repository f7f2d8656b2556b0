//! Fuzz harnesses for what a guest sends to its gate. Nothing here can resolve a name or make a connection.

mod opening;
mod requests;

pub use opening::opening;
pub use requests::network;
