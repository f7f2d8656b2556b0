//! What can go wrong. Most of it is read by a model, so each message says what to do next.

use std::io;
use std::path::PathBuf;

/// Why a tool, or the server, has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The sandbox or its host refused.
    #[error(transparent)]
    Sandbox(#[from] thawbox_sandbox::Error),
    /// The settings ask for a sandbox that outlives its client.
    #[error("on_expiry cannot be pause, because the sandbox of an MCP client is never resumed")]
    WouldPause,
    /// The client does not speak MCP.
    #[error("cannot serve the MCP client: {0}")]
    Protocol(Box<dyn std::error::Error + Send + Sync>),
    /// The client has gone.
    #[error("the server is shutting down")]
    Closing,
    /// The client no longer wants the result.
    #[error("the call was cancelled")]
    Cancelled,
    /// The sandbox has ended, for this reason.
    #[error(
        "the sandbox is lost, with its files and processes: {0}. Call rollback to return to a checkpoint; \
         any other call starts a fresh sandbox"
    )]
    Lost(String),
    /// Another sandbox has taken the place of the one that a call was using.
    #[error("the call was cut short, because a rollback or a fresh start has replaced the sandbox")]
    Replaced,
    /// This many calls are under way, which is the limit.
    #[error("{0} calls are under way already; wait for one to end, or cancel it")]
    TooManyCalls(usize),
    /// The argument with this name has this fault.
    #[error("bad argument `{0}`: {1}")]
    Argument(String, String),
    /// The browser in the sandbox could not do it, for this reason.
    #[error("the browser has failed: {0}")]
    Browser(String),
    /// There is nothing to roll back to.
    #[error("there is no checkpoint yet; call checkpoint to save one")]
    NoCheckpoints,
    /// No checkpoint has this name. Those that exist follow.
    #[error("there is no checkpoint {0:?}; there are {1:?}")]
    NoSuchCheckpoint(String, Vec<String>),
    /// No more names can be added.
    #[error("there are already {0} checkpoints; give the name of one to replace it")]
    TooManyCheckpoints(usize),
    /// A checkpoint could not be started.
    #[error("cannot roll back, so the sandbox is left as it was: {0}")]
    NotRolledBack(thawbox_sandbox::Error),
    /// A checkpoint could not be started, and no sandbox runs.
    #[error(
        "cannot roll back, and no sandbox is running: {0}. Call rollback again; any other call starts a \
         fresh sandbox"
    )]
    NotRestored(thawbox_sandbox::Error),
    /// The file that marks checkpoints as in use cannot be handled.
    #[error("cannot use {}: {}", .0.display(), .1)]
    Claim(PathBuf, io::Error),
    /// The file at this path is not text, and has this many bytes.
    #[error("{0} is a binary file of {1} bytes; inspect it with run, for example with `od` or `base64`")]
    Binary(String, u64),
    /// The file at this path is, or would become, larger than this many MiB.
    #[error("{0} has or would have more than {1} MiB, which is too much to edit; change it with run")]
    TooLarge(String, usize),
    /// The text to replace is not in the file at this path.
    #[error("old_text does not occur in {0}; it must match exactly, with its spaces and line breaks")]
    NoMatch(String),
    /// The text to replace is in the file at this path more than once.
    #[error("old_text occurs {1} times in {0}; add surrounding text to make it unique, or set replace_all")]
    Ambiguous(String, usize),
}
