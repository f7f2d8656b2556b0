//! Posts alerts, on a thread that holds up nothing else.

use std::sync::OnceLock;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use thawbox_http_client::HttpClient;
use tokio::sync::watch;
use ureq::http::Uri;

/// For one post, and for the last ones of a process that is about to exit.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 64;

/// A body, what counts it as waiting, and what to call with the cause if it does not arrive.
type Post = (String, watch::Receiver<()>, Box<dyn FnOnce(String) + Send>);

pub struct Webhook {
    url: Uri,
    queue: OnceLock<SyncSender<Post>>,
    /// Each post holds a receiver.
    waiting: watch::Sender<()>,
}

impl Webhook {
    pub fn new(url: Uri) -> Self {
        Self { url, queue: OnceLock::new(), waiting: watch::Sender::new(()) }
    }

    /// It is tried once.
    pub fn post(&self, body: String, failed: impl FnOnce(String) + Send + 'static) {
        let queue = self.queue.get_or_init(|| {
            let (queue, posts) = mpsc::sync_channel::<Post>(MAX_WAITING);
            let url = self.url.clone();
            let deliver = move || {
                let http = HttpClient::new(TIMEOUT);
                for (body, _waiting, failed) in posts {
                    send(&http, &url, &body).unwrap_or_else(failed);
                }
            };
            // If there is no thread, every post fails below.
            let _ = thread::Builder::new().name("webhook".into()).spawn(deliver);
            queue
        });
        if let Err(mpsc::TrySendError::Full(post) | mpsc::TrySendError::Disconnected(post)) =
            queue.try_send((body, self.waiting.subscribe(), Box::new(failed)))
        {
            post.2("too many alerts are waiting".into());
        }
    }

    pub async fn settle(&self) {
        let _ = tokio::time::timeout(TIMEOUT, self.waiting.closed()).await;
    }
}

fn send(http: &HttpClient, url: &Uri, body: &str) -> Result<(), String> {
    let agent = http.agent_for(url).map_err(|error| error.to_string())?;
    let request = agent.post(url).config().timeout_global(Some(TIMEOUT)).build();
    let status =
        request.content_type("application/json").send(body).map_err(|error| error.to_string())?.status();
    if status.is_success() { Ok(()) } else { Err(format!("it answered {status}")) }
}
