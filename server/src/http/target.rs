//! Which sandbox a request goes into, if any.

use axum::extract::Request;
use axum::http::header;
use thawbox_api::id::is_id;

use crate::error::ApiError;

/// The port on which E2B's clients expect a sandbox's commands and files.
pub const AGENT_PORT: u16 = 49983;

pub const SANDBOX_HEADER: &str = "e2b-sandbox-id";

/// The sandbox and the port that a request names: in its host, or else in E2B's two headers.
pub fn target(request: &Request) -> Result<Option<(String, u16)>, ApiError> {
    let text = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let in_host = text(header::HOST.as_str()).and_then(|host| host.split_once('.')?.0.split_once('-'));
    let parse_port = |text: &str| {
        let port = text.parse().ok().filter(|port| *port > 0);
        port.ok_or_else(|| ApiError::invalid(format!("a sandbox's port is from 1 to 65535, not {text:?}")))
    };
    if let Some((port, id)) =
        in_host.filter(|(port, id)| port.parse::<u64>().is_ok() && is_id(&id.to_ascii_lowercase()))
    {
        return Ok(Some((id.to_ascii_lowercase(), parse_port(port)?)));
    }
    let Some(id) = text(SANDBOX_HEADER) else { return Ok(None) };
    let port = text("e2b-sandbox-port").map_or(Ok(AGENT_PORT), parse_port)?;
    Ok(Some((id.chars().take(64).collect(), port)))
}
