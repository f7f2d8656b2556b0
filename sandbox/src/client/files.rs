//! Copies files into and out of a sandbox.

use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use thawbox_machine::unblock;
use thawbox_protocol::agent::{Location, Op, Reply};
use thawbox_protocol::message;

use super::Sandbox;
use super::command::bytes;
use crate::{Copied, Error};

impl Sandbox {
    /// Copies a file or a folder into the guest, as `cp -r` would. It belongs to `user`, whose permissions
    /// apply, and whose home a relative `destination` starts from. Each file arrives whole or not at all.
    pub async fn upload(
        &self,
        source: &Path,
        destination: &Path,
        user: Option<&str>,
    ) -> Result<Copied, Error> {
        let (mut writer, hang_up) = self.open_transfer(Op::Upload(location(destination, user))).await?;
        let (source, mut reader) = (source.to_owned(), share(&writer)?);
        let sending = unblock(move || thawbox_transfer::send(&source, &mut writer));
        // The guest may give up long before the end, and then there is no point in sending the rest.
        let verdict = async {
            let reply = unblock(move || message::receive(&mut reader)).await;
            drop(hang_up);
            reply
        };
        match tokio::join!(sending, verdict) {
            (Err(ours), _) if !matches!(ours, thawbox_transfer::Error::Stream(_)) => Err(ours.into()),
            (sent, reply) => match self.route.explain(reply).await? {
                Reply::Done => Ok(sent?),
                Reply::Failed(failure) => Err(failure.into()),
                _ => Err(Error::nonsense("guest")),
            },
        }
    }

    /// Copies a file or a folder out of the guest. Whatever the guest sends, nothing is written outside
    /// `destination`. Otherwise it is as [`Self::upload`].
    pub async fn download(
        &self,
        source: &Path,
        destination: &Path,
        user: Option<&str>,
    ) -> Result<Copied, Error> {
        let (reader, _hang_up) = self.open_transfer(Op::Download(location(source, user))).await?;
        let (source, destination) = (source.to_owned(), destination.to_owned());
        match unblock(move || {
            thawbox_transfer::receive_from(&mut BufReader::new(reader), &source, &destination)
        })
        .await
        {
            Err(thawbox_transfer::Error::Stream(cause)) => self.route.explain(Err(cause)).await,
            received => Ok(received?),
        }
    }

    /// Returns a connection for a thread, once the agent has agreed.
    pub(super) async fn open_transfer(&self, op: Op) -> Result<(UnixStream, HangUp), Error> {
        let mut stream = self.route.request(op).await?;
        self.route.reply(&mut stream).await?;
        let blocking = |stream: UnixStream| stream.set_nonblocking(false).map(|()| stream);
        let stream = stream.into_std().and_then(blocking).map_err(Error::system("set up a transfer"))?;
        let hang_up = HangUp(share(&stream)?);
        Ok((stream, hang_up))
    }
}

/// Ends a transfer's threads when it is dropped, which makes the transfer safe to cancel.
pub(super) struct HangUp(UnixStream);

impl Drop for HangUp {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

fn share(stream: &UnixStream) -> Result<UnixStream, Error> {
    stream.try_clone().map_err(Error::system("set up a transfer"))
}

fn location(path: &Path, user: Option<&str>) -> Location {
    Location { path: bytes(path), user: user.map(str::to_owned) }
}
