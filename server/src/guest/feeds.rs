//! The input of commands. All of one command's goes through one connection, which keeps it in order.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;
use thawbox_sandbox::{Event, Process};
use tokio::sync::{Mutex, mpsc, oneshot};

use super::Guest;
use super::commands::{About, Selector};
use super::rpc::{Answer, Messages, Unary, conclusion};
use crate::error::Refusal;
use crate::lock;

const MAX_INPUT: usize = 8 << 20;
/// How long a request waits for a command that is not reading.
const PATIENCE: Duration = Duration::from_secs(60);

/// By command, for as long as that runs.
pub type Feeds = Mutex<BTreeMap<u32, mpsc::Sender<Portion>>>;

/// Bytes, or else the end of the input, and who waits to hear whether they were taken.
pub struct Portion(Option<Vec<u8>>, oneshot::Sender<bool>);

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SendInput {
    process: Selector,
    input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Piece {
    Start(About),
    Data { input: Input },
    Keepalive {},
}

impl Input {
    fn decode(&self) -> Result<Vec<u8>, Refusal> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        BASE64_STANDARD
            .decode(text)
            .map_err(|cause| Refusal::invalid(format!("the input is not base64: {cause}")))
    }
}

pub(super) async fn send(
    guest: Guest,
    Unary(SendInput { process, input }): Unary<SendInput, MAX_INPUT>,
) -> Answer {
    feed(&guest, &process, Some(input.decode()?)).await?;
    Ok(Json(json!({})))
}

pub(super) async fn close(guest: Guest, Unary(About { process }): Unary<About>) -> Answer {
    feed(&guest, &process, None).await?;
    Ok(Json(json!({})))
}

pub(super) async fn stream(guest: Guest, mut messages: Messages) -> Response {
    let pass_on = async {
        let mut process = None;
        while let Some(piece) = messages.next().await? {
            match (piece, &process) {
                (Piece::Start(about), _) => process = Some(about.process),
                (Piece::Data { input }, Some(process)) => {
                    feed(&guest, process, Some(input.decode()?)).await?
                }
                (Piece::Data { .. }, None) => {
                    Err(Refusal::invalid("the first message must name the process"))?
                }
                (Piece::Keepalive {}, _) => {}
            }
        }
        Ok(json!({}))
    };
    conclusion(pass_on.await)
}

async fn feed(guest: &Guest, selector: &Selector, bytes: Option<Vec<u8>>) -> Result<(), Refusal> {
    let pid = guest.pid(selector)?;
    let closed =
        |how| Refusal::new(StatusCode::PRECONDITION_FAILED, format!("the stdin of process {pid} {how}"));
    if lock(&guest.member.commands).get(&pid).is_some_and(|known| !known.takes_input) {
        return Err(closed("is not enabled: start it with stdin"));
    }
    let (queue, (report, verdict)) = (queue_of(guest, pid).await?, oneshot::channel());
    let hand_over = async { queue.send(Portion(bytes, report)).await.is_ok() && verdict.await == Ok(true) };
    match tokio::time::timeout(PATIENCE, hand_over).await {
        Ok(true) => Ok(()),
        Ok(false) => guest.running_pid(selector).await.and(Err(closed("is closed"))),
        Err(_) => {
            Err(Refusal::new(StatusCode::GATEWAY_TIMEOUT, format!("process {pid} is not reading its input")))
        }
    }
}

async fn queue_of(guest: &Guest, pid: u32) -> Result<mpsc::Sender<Portion>, Refusal> {
    let mut feeds = guest.live.feeds.lock().await;
    feeds.retain(|_, queue| !queue.is_closed());
    if let Some(queue) = feeds.get(&pid) {
        return Ok(queue.clone());
    }
    let process = guest.live.sandbox.feed(guest.running_pid(&Selector::Pid(pid)).await?).await?;
    let (queue, portions) = mpsc::channel(1);
    tokio::spawn(pump(process, portions));
    Ok(feeds.entry(pid).or_insert(queue).clone())
}

async fn pump(mut process: Process, mut portions: mpsc::Receiver<Portion>) {
    let mut stdin = process.take_stdin();
    let write = async {
        while let Some(Portion(bytes, report)) = portions.recv().await {
            let is_taken = match (bytes, &mut stdin) {
                (Some(bytes), Some(stdin)) => stdin.write(&bytes).await.is_ok(),
                (Some(_), None) => false,
                (None, stdin) => match stdin.take() {
                    Some(stdin) => stdin.close().await.is_ok(),
                    None => true,
                },
            };
            let _ = report.send(is_taken);
        }
    };
    let end = async { while !matches!(process.next().await, Ok(Event::Exited(_)) | Err(_)) {} };
    tokio::select! {
        biased;
        () = write => {}
        () = end => {}
    }
}
