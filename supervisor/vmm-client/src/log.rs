//! Passes a monitor's diagnostics on to `tracing`.

use thawbox_protocol::monitor::MAX_LOG_LINE;
use thawbox_protocol::text::printable;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tracing::warn;

/// The `tracing` target of all that a monitor itself says.
pub(crate) const TARGET: &str = "monitor";
/// A monitor limits its own rate, but one that has been taken over must not fill the host's disk either.
const MAX_LINES: usize = 10_000;

/// Emits each line of `channel`, until it ends or has had too many.
pub(crate) async fn forward_log(channel: impl AsyncRead + Unpin) {
    let mut reader = BufReader::new(channel);
    for _ in 0..MAX_LINES {
        let mut line = Vec::new();
        // It fails only when the monitor has gone.
        let Ok(1..) = (&mut reader).take(MAX_LOG_LINE as u64).read_until(b'\n', &mut line).await else {
            return;
        };
        warn!(target: TARGET, "{}", printable(String::from_utf8_lossy(&line).trim_end()));
        tokio::task::yield_now().await;
    }
    warn!("the monitor has logged {MAX_LINES} lines, so the rest are dropped");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn lines_are_escaped_and_capped_in_length_and_number() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber =
            tracing_subscriber::fmt().without_time().with_level(false).with_writer(file.reopen().unwrap());
        let _default = tracing::subscriber::set_default(subscriber.finish());
        let flood = format!("a\x1b[2Jb\n{}\n{}", "x".repeat(MAX_LOG_LINE + 1), "more\n".repeat(MAX_LINES));
        forward_log(flood.as_bytes()).await;

        let text = std::fs::read_to_string(file.path()).unwrap();
        let lines: Vec<_> = text.lines().collect();
        let long = format!("monitor: {}", "x".repeat(MAX_LOG_LINE));
        assert_eq!(lines[..3], [r"monitor: a\u{1b}[2Jb", &long, "monitor: x"]);
        assert_eq!(lines.len(), MAX_LINES + 1);
        assert!(lines[MAX_LINES].ends_with("the rest are dropped"));
    }
}
