//! Answers in JSON.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use serde_json::Value;
use thawbox_audit::json::to_line;

const HEADERS: [(HeaderName, &str); 1] = [(header::CONTENT_TYPE, "application/json")];
/// How much of a list is encoded ahead of the client.
const LIST_PIECE: usize = 32 << 10;

/// Unlike axum's, it escapes all control and bidirectional characters.
pub struct Json<T>(pub T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        (HEADERS, to_line(&self.0)).into_response()
    }
}

/// An object with one list, under `key`. Its items are made only as fast as the client reads them.
pub fn json_list(key: &str, items: impl Iterator<Item = Value> + Send + 'static) -> Response {
    let items = items
        .enumerate()
        .map(|(index, item)| format!("{}{}", if index > 0 { "," } else { "" }, to_line(&item)));
    let mut texts = [format!("{{{}:[", to_line(&key))].into_iter().chain(items).chain(["]}".into()]);
    let pieces = std::iter::from_fn(move || {
        let mut piece = texts.next()?;
        while piece.len() < LIST_PIECE
            && let Some(text) = texts.next()
        {
            piece += &text;
        }
        Some(Ok::<_, Infallible>(piece))
    });
    (HEADERS, Body::from_stream(stream::iter(pieces))).into_response()
}
