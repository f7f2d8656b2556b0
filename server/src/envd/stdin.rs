//! The input of commands. All of one command's goes through one connection, which keeps it in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;
use thawbox_client::{Event, Process};
use tokio::sync::{mpsc, oneshot};

use super::Guest;
use super::commands::{ProcessRef, Selector};
use super::rpc::{Answer, Messages, Unary, conclusion};
use crate::error::ApiError;
use crate::json::Json;
use crate::limits::{GUEST_CONNECTION, Reservation};
use crate::sandboxes::running::StdinChunk;

const MAX_INPUT: usize = 8 << 20;
/// How long a request waits for a command that is not reading.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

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
    Start(ProcessRef),
    Data { input: Input },
    Keepalive {},
}

impl Input {
    fn decode(self) -> Result<Vec<u8>, ApiError> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        BASE64_STANDARD
            .decode(text)
            .map_err(|cause| ApiError::invalid(format!("the input is not base64: {cause}")))
    }
}

pub(super) async fn send(
    guest: Guest,
    Unary(SendInput { process, input }): Unary<SendInput, MAX_INPUT>,
) -> Answer {
    feed(&guest, &process, Some(input.decode()?)).await?;
    Ok(Json(json!({})))
}

pub(super) async fn close(guest: Guest, Unary(ProcessRef { process }): Unary<ProcessRef>) -> Answer {
    feed(&guest, &process, None).await?;
    Ok(Json(json!({})))
}

pub(super) async fn stream(guest: Guest, mut messages: Messages) -> Response {
    let pass_on = async {
        let mut process = None;
        while let Some(piece) = messages.next().await? {
            match (piece, &process) {
                (Piece::Start(start), _) => process = Some(start.process),
                (Piece::Data { input }, Some(process)) => {
                    feed(&guest, process, Some(input.decode()?)).await?
                }
                (Piece::Data { .. }, None) => {
                    Err(ApiError::invalid("the first message must name the process"))?
                }
                (Piece::Keepalive {}, _) => {}
            }
        }
        Ok(json!({}))
    };
    conclusion(pass_on.await)
}

async fn feed(guest: &Guest, selector: &Selector, bytes: Option<Vec<u8>>) -> Result<(), ApiError> {
    let pid = guest.pid(selector)?;
    let closed =
        |how| ApiError::new(StatusCode::PRECONDITION_FAILED, format!("the stdin of process {pid} {how}"));
    if guest.sandbox.commands.get(pid).is_some_and(|command| !command.takes_input) {
        return Err(closed("is not enabled: start it with stdin"));
    }
    let queue = queue_of(guest, pid).await?;
    let (report, verdict) = oneshot::channel();
    let is_claimed = Arc::<AtomicBool>::default();
    let chunk = StdinChunk { bytes, report, is_claimed: is_claimed.clone(), _memory: guest.memory.clone() };
    let hand_over = async { queue.send(chunk).await.is_ok() && verdict.await == Ok(true) };
    match tokio::time::timeout(WRITE_TIMEOUT, hand_over).await {
        Ok(true) => Ok(()),
        Ok(false) => guest.running_pid(selector).await.and(Err(closed("is closed"))),
        Err(_) => {
            let has_begun = is_claimed.swap(true, Ordering::Relaxed);
            let fate =
                if has_begun { "it gets the rest of this if it reads on" } else { "it gets none of this" };
            Err(ApiError::new(
                StatusCode::GATEWAY_TIMEOUT,
                format!("process {pid} is not reading its input; {fate}"),
            ))
        }
    }
}

async fn queue_of(guest: &Guest, pid: u32) -> Result<mpsc::Sender<StdinChunk>, ApiError> {
    let mut queues = guest.running.stdin_queues.lock().await;
    queues.retain(|_, queue| !queue.is_closed());
    if let Some(queue) = queues.get(&pid) {
        return Ok(queue.clone());
    }
    let memory = guest.memory.sibling();
    memory.grow(GUEST_CONNECTION)?;
    let process = guest.running.client.attach_stdin(guest.running_pid(&Selector::Pid(pid)).await?).await?;
    let (queue, chunks) = mpsc::channel(1);
    tokio::spawn(pump(process, chunks, memory));
    Ok(queues.entry(pid).or_insert(queue).clone())
}

async fn pump(mut process: Process, mut chunks: mpsc::Receiver<StdinChunk>, _memory: Reservation) {
    let mut stdin = process.take_stdin();
    let write = async {
        while let Some(StdinChunk { bytes, report, is_claimed, _memory }) = chunks.recv().await {
            if is_claimed.swap(true, Ordering::Relaxed) {
                continue;
            }
            let is_taken = match (bytes, &mut stdin) {
                (Some(bytes), Some(stdin)) => stdin.write(&bytes).await.is_ok(),
                (Some(_), None) => false,
                (None, stdin) => match stdin.take() {
                    Some(stdin) => stdin.close().await.is_ok(),
                    None => true,
                },
            };
            // The request may have given up.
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
