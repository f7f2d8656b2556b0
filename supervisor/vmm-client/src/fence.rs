//! Keeps the guests of a server that has lost contact with its cluster from acting, so that another can take them over.
//!
//! The server writes its id and a deadline to a file whenever the cluster confirms that it is a member. Past that
//! deadline nothing is read from any monitor, and a guest has no other way out. So it holds even if the server hangs.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fs, io, thread};

use rustix::time::{ClockId, clock_gettime};
use thawbox_store::{Error, IoContext};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::{Sleep, sleep};

use crate::Hold;

/// How often a fence that has closed is looked at.
const POLL: Duration = Duration::from_millis(100);

/// Until when the guests of one run of a server may act. Clones share the state.
#[derive(Clone)]
pub struct Fence(Arc<Shared>);

struct Shared {
    path: PathBuf,
    server: String,
    /// The latest that has been read, in milliseconds of [`Fence::now`].
    deadline: AtomicU64,
}

impl Fence {
    /// The time since the host booted. It includes any for which the host was suspended.
    pub fn now() -> Duration {
        clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
    }

    /// Lets the guests of `server` act until `deadline`.
    pub fn extend(path: &Path, server: &str, deadline: Duration) -> Result<(), Error> {
        // A link needs no room for its content, so a full disk does not close the fence.
        let new = path.with_extension("new");
        let _ = fs::remove_file(&new);
        std::os::unix::fs::symlink(format!("{server} {}", deadline.as_millis()), &new)
            .and_then(|()| fs::rename(&new, path))
            .io_context("write", path)
    }

    /// The fence at `path`, if there is one.
    pub fn open(path: &Path) -> Result<Option<Self>, Error> {
        let (server, deadline) = match read(path).io_context("read", path) {
            Err(error) if error.is_not_found() => return Ok(None),
            content => content?,
        };
        Ok(Some(Self(Arc::new(Shared { path: path.into(), server, deadline: deadline.into() }))))
    }

    /// The id of the server whose guests it holds.
    pub fn server(&self) -> &str {
        &self.0.server
    }

    /// How much longer guests may act, unless they may not.
    pub fn time_left(&self) -> Option<Duration> {
        let Shared { path, server, deadline } = &*self.0;
        let left = || Duration::from_millis(deadline.load(Ordering::Relaxed)).checked_sub(Self::now());
        left().or_else(|| {
            let (_, latest) = read(path).ok().filter(|(writer, _)| writer == server)?;
            deadline.fetch_max(latest, Ordering::Relaxed);
            left()
        })
    }

    /// Blocks while guests may not act.
    pub fn wait(&self) {
        while self.time_left().is_none() {
            thread::sleep(POLL);
        }
    }

    /// Keeps `hold` up for as long as guests may not act.
    pub(crate) async fn report(&self, hold: &Hold) -> Infallible {
        loop {
            let left = self.time_left();
            match left {
                Some(_) => hold.end(),
                None => hold.begin("the sandbox is held until its server can reach Kubernetes again".into()),
            }
            sleep(left.unwrap_or(POLL)).await;
        }
    }
}

fn read(path: &Path) -> io::Result<(String, u64)> {
    let text = fs::read_link(path)?.to_string_lossy().into_owned();
    let fields =
        text.split_once(' ').and_then(|(server, deadline)| Some((server.into(), deadline.parse().ok()?)));
    fields.ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// A monitor's stream, which yields nothing while its fence is closed.
pub(crate) struct FencedReader<R> {
    reader: R,
    fence: Option<Fence>,
    pause: Option<Pin<Box<Sleep>>>,
}

impl<R> FencedReader<R> {
    pub fn new(reader: R, fence: Option<Fence>) -> Self {
        Self { reader, fence, pause: None }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for FencedReader<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        while self.fence.as_ref().is_some_and(|fence| fence.time_left().is_none()) {
            ready!(self.pause.get_or_insert_with(|| Box::pin(sleep(POLL))).as_mut().poll(context));
            self.pause = None;
        }
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn nothing_is_read_past_the_deadline_until_the_same_server_extends_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fence");
        assert!(Fence::open(&path).unwrap().is_none());
        Fence::extend(&path, "first", Duration::ZERO).unwrap();
        let mut stream = FencedReader::new(&[7][..], Fence::open(&path).unwrap());
        let later = Fence::now() + Duration::from_secs(3600);

        timeout(10 * POLL, stream.read_u8()).await.unwrap_err();
        Fence::extend(&path, "second", later).unwrap();
        timeout(10 * POLL, stream.read_u8()).await.unwrap_err();
        Fence::extend(&path, "first", later).unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), 7);
    }
}
