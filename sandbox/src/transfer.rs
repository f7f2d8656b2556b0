//! Copies files into and out of a sandbox.

use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use thawbox_api::error::{host_error, protocol_error, system_error};
use thawbox_client::Agent;
use thawbox_guest_protocol::agent::{Location, Op, Reply};
use thawbox_protocol::message;
use thawbox_vmm_client::spawn_blocking;

use crate::{Copied, Error};

pub async fn upload(
    agent: &Agent,
    source: &Path,
    destination: &Path,
    user: Option<&str>,
) -> Result<Copied, Error> {
    let (mut writer, hang_up) = open(agent, Op::Upload(location(destination, user))).await?;
    let source = source.to_owned();
    let mut reader = share(&writer)?;
    let sending = spawn_blocking(move || thawbox_transfer::send(&source, &mut writer));
    // The guest may give up long before the end, and then there is no point in sending the rest.
    let verdict = async {
        let reply = spawn_blocking(move || message::receive(&mut reader)).await;
        drop(hang_up);
        reply
    };
    match tokio::join!(sending, verdict) {
        (Err(ours), _) if !matches!(ours, thawbox_transfer::Error::Stream(_)) => Err(host_error(ours)),
        (sent, reply) => match agent.explain(reply).await? {
            Reply::Done => sent.map_err(host_error),
            Reply::Failed(failure) => Err(failure.into()),
            _ => Err(protocol_error("guest")),
        },
    }
}

pub async fn download(
    agent: &Agent,
    source: &Path,
    destination: &Path,
    user: Option<&str>,
) -> Result<Copied, Error> {
    let (reader, _hang_up) = open(agent, Op::Download(location(source, user))).await?;
    let source = source.to_owned();
    let destination = destination.to_owned();
    match spawn_blocking(move || {
        thawbox_transfer::receive_from(&mut BufReader::new(reader), &source, &destination)
    })
    .await
    {
        Err(thawbox_transfer::Error::Stream(cause)) => agent.explain(Err(cause)).await,
        received => received.map_err(host_error),
    }
}

/// Returns a connection for a thread, once the agent has agreed.
pub async fn open(agent: &Agent, op: Op) -> Result<(UnixStream, HangUp), Error> {
    let mut stream = agent.request(op).await?;
    agent.reply(&mut stream).await?;
    let blocking = |stream: UnixStream| stream.set_nonblocking(false).map(|()| stream);
    let stream = stream.into_std().and_then(blocking).map_err(system_error("set up a transfer"))?;
    let hang_up = HangUp(share(&stream)?);
    Ok((stream, hang_up))
}

/// Ends a transfer's threads when it is dropped, which makes the transfer safe to cancel.
pub struct HangUp(UnixStream);

impl Drop for HangUp {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

fn share(stream: &UnixStream) -> Result<UnixStream, Error> {
    stream.try_clone().map_err(system_error("set up a transfer"))
}

fn location(path: &Path, user: Option<&str>) -> Location {
    Location { path: path.as_os_str().as_encoded_bytes().to_vec().into(), user: user.map(str::to_owned) }
}
