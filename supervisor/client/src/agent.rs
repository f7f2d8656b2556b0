//! Requests to a guest's agent.

use std::io;
use std::pin::Pin;
use std::sync::Arc;

use thawbox_api::Error;
use thawbox_api::exec_limits::check_op;
use thawbox_guest_protocol::agent::{Op, Reply};
use thawbox_protocol::message;
use thawbox_supervisor::{MAX_REPLY, receive_within};
use tokio::io::AsyncRead;
use tokio::net::UnixStream;

/// Something that leads to an agent: a supervisor, or the emulated host's broker.
pub trait Endpoint: Send + Sync {
    /// Sends `op`, and returns the connection on which the agent replies.
    fn request(&self, op: Op) -> Pin<Box<dyn Future<Output = Result<UnixStream, Error>> + Send + '_>>;

    /// Why a connection has broken, if that is known.
    fn diagnose(&self) -> Pin<Box<dyn Future<Output = Option<Error>> + Send + '_>>;
}

/// The way to one agent.
#[derive(Clone)]
pub struct Agent(pub Arc<dyn Endpoint>);

impl Agent {
    /// Asks for `op`, and returns the connection on which the agent replies.
    pub async fn request(&self, op: Op) -> Result<UnixStream, Error> {
        check_op(&op)?;
        self.0.request(op).await
    }

    /// Asks for an operation that has one reply.
    pub async fn ask(&self, op: Op) -> Result<Reply, Error> {
        let limit = if matches!(op, Op::List | Op::Flush) { message::MAX_BODY } else { MAX_REPLY };
        self.reply_within(&mut self.request(op).await?, limit).await
    }

    /// Reads the next reply. One that reports a failure becomes the error.
    pub async fn reply(&self, stream: &mut (impl AsyncRead + Unpin)) -> Result<Reply, Error> {
        self.reply_within(stream, MAX_REPLY).await
    }

    async fn reply_within(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        limit: usize,
    ) -> Result<Reply, Error> {
        let reply = receive_within(stream, limit).await.and_then(|body| message::decode(&body));
        match self.explain(reply).await? {
            Reply::Failed(failure) => Err(failure.into()),
            reply => Ok(reply),
        }
    }

    /// Replaces the error of a broken connection with its cause, if that is known.
    pub async fn explain<T>(&self, result: io::Result<T>) -> Result<T, Error> {
        let cause = match result {
            Ok(value) => return Ok(value),
            Err(cause) => cause,
        };
        // With invalid data, the request was too long or the reply malformed.
        let known = if cause.kind() == io::ErrorKind::InvalidData { None } else { self.0.diagnose().await };
        Err(known.unwrap_or(Error::System("talk to the guest", cause)))
    }
}
