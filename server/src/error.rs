//! Why the server cannot run, and why it turns a request down.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::PathBuf;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::log;

/// Why the server cannot start, or did not stop cleanly.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is not valid.
    #[error("{0}")]
    Invalid(String),
    /// There is no hardware virtualization, and emulation was not asked for.
    #[error("{0}; to serve from the emulated host, which is no security boundary, pass --accel emulated")]
    NoKvm(thawbox_sandbox::Error),
    /// Another server has this home folder.
    #[error("another server is using {0:?}: stop it, or give this one its own THAWBOX_HOME")]
    HomeTaken(PathBuf),
    /// The address cannot be had.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The system refused.
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    /// This many sandboxes could not be paused, or not flushed.
    #[error("{0} sandboxes did not stop cleanly; the log has the causes")]
    Unclean(usize),
    /// A sandbox cannot be started with these settings.
    #[error(transparent)]
    Sandbox(#[from] thawbox_sandbox::Error),
}

/// The answer to a request that fails. Its message is for the client.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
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

    /// What is somebody else's gets the same words.
    pub fn missing(what: &str, name: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("{what} {name:?} was not found"))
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

    pub fn draining() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
    }
}

impl From<thawbox_sandbox::Error> for Refusal {
    fn from(error: thawbox_sandbox::Error) -> Self {
        use thawbox_sandbox::Error::*;

        let status = match &error {
            Invalid(_) | ProgramNotFound(_) | NotExecutable(_) | Guest(_) => StatusCode::BAD_REQUEST,
            NotFound(..) | NoSuchCommand(_) | File(ErrorKind::NotFound, _) => StatusCode::NOT_FOUND,
            File(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem, _) => StatusCode::FORBIDDEN,
            File(ErrorKind::AlreadyExists, _) => StatusCode::CONFLICT,
            File(ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => StatusCode::INSUFFICIENT_STORAGE,
            File(..) => StatusCode::BAD_REQUEST,
            Overdue => StatusCode::GATEWAY_TIMEOUT,
            NotFlushed(_) => {
                log::error("failure", json!({ "error": error.to_string() }));
                let message = "the sandbox is removed, but files that were still open did not reach S3";
                return Self::new(StatusCode::INTERNAL_SERVER_ERROR, message);
            }
            OtherUser(_) => return Self::forbidden("that snapshot belongs to another user or organization"),
            Stopped(id, _) => return Self::missing("sandbox", id),
            // It can name the host's paths and endpoints.
            _ => {
                log::error("failure", json!({ "error": error.to_string() }));
                return Self::failed();
            }
        };
        Self::new(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let body = Json(json!({ "code": self.status.as_u16(), "message": self.message }));
        let mut response = (self.status, body).into_response();
        match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"))
            }
            _ => response.headers_mut().insert("should-retry", HeaderValue::from_static("false")),
        };
        response
    }
}
