//! Why the server cannot run, and why it turns a request down.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::PathBuf;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::json;
use thawbox_protocol::text::printable;

use crate::json::Json;

/// A longer message loses its middle. It can quote a request.
const MAX_MESSAGE: usize = 4096;
/// What a client is told of any crash. The real reason can name the host's paths, and is in the logs.
pub const CRASH_REASON: &str = "its VM, its supervisor or the host has failed";

/// Why the server cannot start, or did not stop cleanly.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is not valid.
    #[error("{0}")]
    Invalid(String),
    /// There is no hardware virtualization, and emulation was not asked for.
    #[error("{0}; to serve from the emulated host, which is no security boundary, pass --accel emulated")]
    NoKvm(thawbox_api::Error),
    /// Another server has this home folder.
    #[error("another server is using {0:?}: stop it, or give this one its own THAWBOX_HOME")]
    HomeTaken(PathBuf),
    /// The address cannot be had.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The system refused.
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    /// This many sandboxes could not be paused or removed, or have writes that did not reach S3.
    #[error("{0} sandboxes did not stop cleanly; the log has the causes")]
    Unclean(usize),
    /// It cannot join its cluster, or is no longer a member.
    #[error(transparent)]
    Cluster(#[from] thawbox_cluster::Error),
    /// A sandbox cannot be started with these settings.
    #[error(transparent)]
    Sandbox(#[from] thawbox_api::Error),
}

/// The answer to a request that fails. Its message is for the client.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// Set if the request has failed because its sandbox does not run. The response has it as an extension.
    pub not_running: Option<NotRunning>,
    /// Set if the request has had no effect, and another server might do better. The response has it too.
    pub reroute: Option<Reroute>,
}

/// Why a request is for another server of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reroute {
    /// This one is full, is shutting down or has the wrong CPU.
    Declined,
    /// This one does not have what the request is for.
    Moved,
}

/// Why a sandbox does not run.
#[derive(Clone, Debug)]
pub enum NotRunning {
    Paused,
    /// It has crashed, and is paused as it was at this time.
    RolledBack(String),
    Gone,
}

impl NotRunning {
    pub fn of(error: &thawbox_api::Error) -> Option<Self> {
        match error {
            thawbox_api::Error::Paused(_) => Some(Self::Paused),
            thawbox_api::Error::Unsent(unsent) if unsent.pause_error.is_none() => Some(Self::Paused),
            thawbox_api::Error::RolledBack(_, rollback) => Some(Self::RolledBack(rollback.paused_at.clone())),
            thawbox_api::Error::Stopped(..) => Some(Self::Gone),
            _ => None,
        }
    }

    /// The answer to a request into the sandbox. E2B's SDKs take a 502 that has the words "was not found" for a sandbox
    /// that is killed or paused, and any other for a fault of the network.
    pub fn bad_gateway(&self) -> ApiError {
        let message = match self {
            Self::Gone => {
                "The sandbox was not found: the sandbox was killed or reached its end of life".into()
            }
            _ => format!("The sandbox was not found running: it {}", self.describe()),
        };
        ApiError::new(StatusCode::BAD_GATEWAY, message)
    }

    /// A sentence without its subject, which is the sandbox.
    fn describe(&self) -> String {
        match self {
            Self::Paused => "is paused; connect to it first".into(),
            Self::RolledBack(paused_at) => format!(
                "has crashed and gone back to its pause of {paused_at}, losing what it did since; connect to it to \
                 carry on from there"
            ),
            Self::Gone => "was not found".into(),
        }
    }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let message = message.into();
        let message = if message.len() > MAX_MESSAGE { printable(&message) } else { message };
        Self { status, message, not_running: None, reroute: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    /// Also for what belongs to another tenant.
    pub fn missing(what: &str, name: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("{what} {name:?} was not found"))
    }

    pub fn not_running(id: &str, cause: NotRunning) -> Self {
        let status = if let NotRunning::Gone = cause { StatusCode::NOT_FOUND } else { StatusCode::CONFLICT };
        let message = format!("sandbox {id:?} {}", cause.describe());
        Self { not_running: Some(cause), ..Self::new(status, message) }
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn full(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub fn unsupported(what: &str) -> Self {
        Self::invalid(format!("thawbox does not support {what}"))
    }

    pub fn failed() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the server has failed; its log has the cause")
    }

    /// A failure whose `cause` goes only to the log, since it can name the host's paths and endpoints.
    pub fn logged(cause: &impl std::fmt::Display) -> Self {
        tracing::error!(error = %cause, "failure");
        Self::failed()
    }

    pub fn draining() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down").for_another_server()
    }

    /// For a tenant that has so many running.
    pub fn at_ceiling(count: usize) -> Self {
        Self::full(format!("you have {count} sandboxes running, which is your limit"))
    }

    pub fn for_another_server(self) -> Self {
        Self { reroute: Some(Reroute::Declined), ..self }
    }

    pub fn moved() -> Self {
        let message = "the server that has the sandbox cannot be reached; try again";
        Self { reroute: Some(Reroute::Moved), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, message) }
    }
}

impl From<thawbox_cluster::Error> for ApiError {
    fn from(error: thawbox_cluster::Error) -> Self {
        let message = match error {
            thawbox_cluster::Error::Host(error) => return error.into(),
            thawbox_cluster::Error::Damaged(_) => return Self::logged(&error),
            thawbox_cluster::Error::Expelled => return Self::moved(),
            thawbox_cluster::Error::Kubernetes { .. } => "the server cannot reach Kubernetes; try again",
            thawbox_cluster::Error::Store(_) => "the cluster's store in S3 cannot be used; try again",
        };
        tracing::error!(%error, "failure");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }
}

impl From<thawbox_api::Error> for ApiError {
    fn from(error: thawbox_api::Error) -> Self {
        use thawbox_api::Error::*;

        let not_running = NotRunning::of(&error);
        let logged = |status, message: &str| {
            tracing::error!(%error, "failure");
            Self { not_running: not_running.clone(), ..Self::new(status, message) }
        };
        let status = match &error {
            Invalid(_) | ProgramNotFound(_) | NotExecutable(_) | Guest(_) => StatusCode::BAD_REQUEST,
            NotFound(..) | NoSuchCommand(_) | File(ErrorKind::NotFound, _) => StatusCode::NOT_FOUND,
            File(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem, _) => StatusCode::FORBIDDEN,
            File(ErrorKind::AlreadyExists, _) | NotPaused(_) => StatusCode::CONFLICT,
            File(ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => StatusCode::INSUFFICIENT_STORAGE,
            File(..) => StatusCode::BAD_REQUEST,
            Overdue | GuestUnresponsive(_) => StatusCode::GATEWAY_TIMEOUT,
            Unresponsive(_) => {
                return logged(StatusCode::GATEWAY_TIMEOUT, "the sandbox's supervisor does not answer");
            }
            Starting(_) => StatusCode::SERVICE_UNAVAILABLE,
            NameTaken(what, name) => {
                return Self::conflict(format!("there is already a {what} named {name:?}"));
            }
            Unaudited(_) => {
                let message = "the sandbox takes no new work, because its audit log cannot be written";
                return logged(StatusCode::SERVICE_UNAVAILABLE, message);
            }
            NotFlushed(_) => {
                return logged(StatusCode::INTERNAL_SERVER_ERROR, "files on S3 mounts could not be uploaded");
            }
            Unsent(thawbox_api::Unsent { sandbox, files, .. }) => {
                let message = format!(
                    "the sandbox is kept, because files did not reach S3: {files}. Kill it again, connect to it to \
                     copy them out, or give them up with DELETE /sandboxes/{sandbox}?discard=true"
                );
                return logged(StatusCode::INTERNAL_SERVER_ERROR, &message);
            }
            OtherUser(_) => return Self::forbidden("that snapshot belongs to another user or organization"),
            Stopped(id, _) | Paused(id) | RolledBack(id, _) => {
                return Self::not_running(id, not_running.unwrap_or(NotRunning::Gone));
            }
            _ => return Self::logged(&error),
        };
        Self::new(status, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let body = Json(json!({ "code": self.status.as_u16(), "message": self.message }));
        let mut response = (self.status, body).into_response();
        match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"))
            }
            _ => response.headers_mut().insert("should-retry", HeaderValue::from_static("false")),
        };
        if let Some(cause) = self.not_running {
            response.extensions_mut().insert(cause);
        }
        if let Some(reroute) = self.reroute {
            response.extensions_mut().insert(reroute);
        }
        response
    }
}
