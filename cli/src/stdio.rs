//! This process's standard streams, which may be slow, closed or left non-blocking by whoever started it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pipe::PIPE_BUF;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::isatty;
use thawbox_protocol::lock;
use thawbox_sandbox::Stream;
use thawbox_server::log::{Queue, Stderr};
use thawbox_store::ProgressBar;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

const READ_BYTES: usize = 64 << 10;
/// How many bytes of queued messages may wait for their reader, and how long an exit waits for them.
const QUEUE_BYTES: usize = 1 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

const CLEAR_LINE: &str = "\x1b[K";
/// How long work goes on before it gets a bar that moves, and how often that does.
const BUSY_DELAY: Duration = Duration::from_secs(1);
const BUSY_INTERVAL: Duration = Duration::from_millis(150);

static STATUS: Mutex<Status> = Mutex::new(Status::Empty);
static MESSAGES: OnceLock<Arc<Queue>> = OnceLock::new();

/// What is on the terminal's last line, until the next message or line of data clears it.
#[derive(Clone, Copy, PartialEq)]
enum Status {
    Empty,
    /// A bar that says how far the work is.
    Progress,
    /// One that only moves.
    Busy,
}

/// Tells the user something.
pub fn say(message: &str) {
    let is_bar = ProgressBar::is_unfinished(message) && isatty(stderr());
    let shown = std::mem::replace(&mut *lock(&STATUS), if is_bar { Status::Progress } else { Status::Empty });
    let clear = if shown == Status::Empty { "" } else { CLEAR_LINE };
    let line = format!("{clear}thawbox: {message}{}", if is_bar { '\r' } else { '\n' });
    match MESSAGES.get() {
        Some(queue) => queue.push(line, QUEUE_BYTES),
        // There is nowhere left to report that this failed.
        None => _ = write_all(stderr(), line.as_bytes()),
    }
}

/// If `work` takes long and stderr is a terminal, that shows a bar meanwhile.
pub async fn busy<T>(label: &str, work: impl Future<Output = T>) -> T {
    let animate = async {
        let began = Instant::now();
        sleep(BUSY_DELAY).await;
        for place in (0..17).chain((1..=17).rev()).cycle() {
            if let status @ (Status::Empty | Status::Busy) = &mut *lock(&STATUS) {
                *status = Status::Busy;
                let bar = format!("{:.<20}", ".".repeat(place) + "###");
                let line = format!("{CLEAR_LINE}thawbox: [{bar}] {label}, {} s\r", began.elapsed().as_secs());
                let _ = write_all(stderr(), line.as_bytes());
            }
            sleep(BUSY_INTERVAL).await;
        }
    };
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        () = animate, if isatty(stderr()) => unreachable!("it moves for ever"),
    };
    clear_status();
    outcome
}

fn clear_status() {
    if std::mem::replace(&mut *lock(&STATUS), Status::Empty) != Status::Empty {
        let _ = write_all(stderr(), CLEAR_LINE.as_bytes());
    }
}

/// From now on, [`say`] does not wait for its reader. It is for a supervisor whose stderr another program collects.
pub fn queue_messages() {
    let report = |count| format!("thawbox: {count} messages were dropped while nobody read them\n");
    MESSAGES.get_or_init(|| Queue::spawn(Stderr, report));
}

/// Waits for the messages that are queued, if any.
pub fn flush_messages() {
    if let Some(queue) = MESSAGES.get() {
        queue.flush(FLUSH_TIMEOUT);
    }
}

/// Prints a line of data.
pub fn print_line(line: &str) -> io::Result<()> {
    clear_status();
    write_all(stdout(), format!("{line}\n").as_bytes())
}

/// Takes data that a thread writes.
pub struct Stdout;

impl io::Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write_all(stdout(), bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Passes on a command's output, without holding up the sandbox's other clients if its reader is slow.
pub async fn write(stream: Stream, bytes: Vec<u8>) -> io::Result<()> {
    let target = if stream == Stream::Stdout { stdout() } else { stderr() };
    if bytes.len() <= PIPE_BUF && wait(target, PollFlags::OUT, Some(&Timespec::default()))? {
        return write_all(target, &bytes);
    }
    spawn_blocking(move || write_all(target, &bytes)).await?
}

/// As [`write`], for a process that has nothing else to do meanwhile.
pub fn write_blocking(stream: Stream, bytes: &[u8]) -> io::Result<()> {
    write_all(if stream == Stream::Stdout { stdout() } else { stderr() }, bytes)
}

/// The next bytes of stdin. None are left at its end.
pub async fn read() -> io::Result<Vec<u8>> {
    let read = || {
        let mut bytes = Vec::with_capacity(READ_BYTES);
        when_ready(stdin(), PollFlags::IN, || {
            rustix::io::read(stdin(), rustix::buffer::spare_capacity(&mut bytes))
        })?;
        Ok(bytes)
    };
    spawn_blocking(read).await?
}

fn write_all(target: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[when_ready(target, PollFlags::OUT, || rustix::io::write(target, bytes))?..];
    }
    Ok(())
}

fn when_ready(
    file: BorrowedFd,
    ready: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> io::Result<usize> {
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) => drop(wait(file, ready, None)?),
            result => return Ok(result?),
        }
    }
}

fn wait(file: BorrowedFd, ready: PollFlags, timeout: Option<&Timespec>) -> io::Result<bool> {
    Ok(rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&file, ready)], timeout))? > 0)
}
