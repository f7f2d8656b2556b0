//! Serves the console's files. The page then uses the API, as any client does.

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use thawbox_api::id::random_hex;

use crate::error::ApiError;
use crate::http::target::SANDBOX_HEADER;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../console/", $name)))),*] };
}

const PAGE: &str = include_str!("../console/index.html");
const FILES: &[(&str, &str)] = &files! { "api.js", "app.js", "chart.js", "command.js", "console.css", "dom.js", "files.js", "format.js", "icon.svg", "pools.js", "ports.js", "sandbox-actions.js", "sandbox.js", "sandboxes.js", "sign-in.js", "templates.js", "timeline.js" };
const HEADERS: [(&str, &str); 4] = [
    ("cache-control", "no-cache"),
    ("cross-origin-opener-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
        .route("/ui", get(async || Redirect::permanent("ui/")))
        .route("/ui/", get(page))
        .route("/ui/{name}", get(file))
}

/// A guest's files can be downloaded from the same origin, so `'self'` would be no guard for scripts and styles.
async fn page() -> Result<Response, ApiError> {
    let nonce = random_hex(16)?;
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    );
    let own =
        [(header::CONTENT_TYPE, "text/html; charset=utf-8"), (header::CONTENT_SECURITY_POLICY, &policy)];
    Ok((HEADERS, own, PAGE.replace("NONCE", &nonce)).into_response())
}

async fn file(Path(name): Path<String>) -> Result<Response, ApiError> {
    let (_, content) =
        FILES.iter().find(|(known, _)| *known == name).ok_or_else(|| ApiError::missing("file", &name))?;
    let kind = format!("{}; charset=utf-8", mime_guess::from_path(&name).first_or_octet_stream());
    Ok((HEADERS, [(header::CONTENT_TYPE, kind)], *content).into_response())
}

/// For a guest's answer to a request that has named it in a header, and so has the console's origin. A browser could
/// otherwise cache it, and then show it as a page of that origin.
pub fn keep_off_origin(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.append(header::VARY, HeaderValue::from_static(SANDBOX_HEADER));
    headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    response
}
