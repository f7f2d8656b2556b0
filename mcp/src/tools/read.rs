//! `read_file`.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{CallToolResult, ContentBlock, Tool};
use serde_json::json;
use thawbox_sandbox::Sandbox;

use super::arguments::{Arguments, invalid_argument};
use super::{PATH, tool, with_sandbox};
use crate::Error;
use crate::clip::whole_characters;
use crate::workspace::Workspace;

const DEFAULT_LINES: u64 = 2000;
const MAX_BYTES: usize = 64 << 10;
const MAX_PICTURE_BYTES: usize = 5 << 20;
/// A file is binary if it has a zero byte this early.
const SNIFF_BYTES: usize = 8 << 10;

/// Selects a range of whole lines from a file as it is streamed.
struct Page {
    first: u64,
    limit: u64,
    skipped_lines: u64,
    skipped_bytes: u64,
    /// Whether the last byte that was skipped left a line unfinished.
    is_mid_line: bool,
    /// The lines that fit, and the start of the next.
    bytes: Vec<u8>,
    lines: u64,
    has_more: bool,
}

pub fn describe() -> Tool {
    let description = format!(
        "Read a text file in the sandbox. It returns up to {} KiB, with no line numbers. If there is more, a \
         notice in square brackets at the end gives the offset to continue from. A PNG, JPEG, GIF or WebP file of \
         up to {} MiB is returned as a picture.",
        MAX_BYTES >> 10,
        MAX_PICTURE_BYTES >> 20
    );
    let properties = json!({
        "path": { "type": "string", "description": PATH },
        "offset": { "type": "integer", "minimum": 1, "default": 1, "description": "The first line" },
        "limit": {
            "type": "integer",
            "minimum": 1,
            "default": DEFAULT_LINES,
            "description": "The most lines to return",
        },
    });
    tool("read_file", description, properties, &["path"])
}

pub async fn call(
    workspace: &Workspace,
    mut arguments: Arguments,
    cancelled: impl Future<Output = ()>,
) -> Result<CallToolResult, Error> {
    let path = arguments.text("path")?;
    let first = arguments.count("offset")?.unwrap_or(1);
    let mut page = Page::new(first, arguments.count("limit")?.unwrap_or(DEFAULT_LINES));
    let work = |sandbox: Arc<Sandbox>| async move {
        let mut reader = sandbox.files().open(&path).await?;
        let size = reader.info().size;
        let mut start = Vec::new();
        while start.len() < SNIFF_BYTES
            && let Some(piece) = reader.next().await?
        {
            start.extend(piece);
        }
        if let Some(kind) = picture_type(&start).filter(|_| size <= MAX_PICTURE_BYTES as u64) {
            while start.len() <= MAX_PICTURE_BYTES
                && let Some(piece) = reader.next().await?
            {
                start.extend(piece);
            }
            if start.len() <= MAX_PICTURE_BYTES {
                return Ok(ContentBlock::image(BASE64_STANDARD.encode(start), kind));
            }
        }
        if is_binary(&start) {
            return Err(Error::Binary(path, size.max(start.len() as u64)));
        }
        page.push(&start);
        while !page.has_more
            && let Some(piece) = reader.next().await?
        {
            page.push(&piece);
        }
        page.into_text(size).map(ContentBlock::text)
    };
    Ok(CallToolResult::success(vec![with_sandbox(workspace, cancelled, work).await?]))
}

/// The kinds of picture that models take, by their first bytes.
fn picture_type(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

pub fn is_binary(content: &[u8]) -> bool {
    content[..content.len().min(SNIFF_BYTES)].contains(&0)
}

impl Page {
    fn new(first: u64, limit: u64) -> Self {
        Self {
            first,
            limit,
            skipped_lines: 0,
            skipped_bytes: 0,
            is_mid_line: false,
            bytes: Vec::new(),
            lines: 0,
            has_more: false,
        }
    }

    fn push(&mut self, piece: &[u8]) {
        for part in piece.split_inclusive(|byte| *byte == b'\n') {
            let ends_line = part.ends_with(b"\n");
            if self.skipped_lines + 1 < self.first {
                self.skipped_lines += u64::from(ends_line);
                self.skipped_bytes += part.len() as u64;
                self.is_mid_line = !ends_line;
                continue;
            }
            let room = if self.lines < self.limit { MAX_BYTES - self.bytes.len() } else { 0 };
            self.bytes.extend(&part[..part.len().min(room)]);
            if part.len() > room {
                self.has_more = true;
                return;
            }
            self.lines += u64::from(ends_line);
        }
    }

    /// `size` is the file's, or 0 if that is not known.
    fn into_text(self, size: u64) -> Result<String, Error> {
        let Self { first, skipped_lines, skipped_bytes, is_mid_line, bytes, lines, has_more, limit: _ } =
            self;
        if bytes.is_empty() {
            return match skipped_lines + u64::from(is_mid_line) {
                0 => Ok("[the file is empty]".into()),
                total => Err(invalid_argument("offset", format!("the file ends with line {total}"))),
            };
        }
        let shown = match bytes.iter().rposition(|byte| *byte == b'\n') {
            _ if !has_more => &bytes,
            Some(end) => &bytes[..=end],
            None => whole_characters(&bytes),
        };
        let mut text = String::from_utf8_lossy(shown).into_owned();
        let mut note =
            |notice: String| text += &format!("{}[{notice}]", if text.ends_with('\n') { "" } else { "\n" });
        if str::from_utf8(shown).is_err() {
            note("bytes that are not UTF-8 are shown as \u{fffd}; edit_file leaves them as they are".into());
        }
        let rest = size.checked_sub(skipped_bytes + shown.len() as u64).filter(|rest| *rest > 0);
        let rest = rest.map_or("more follows".into(), |rest| format!("{rest} more bytes follow"));
        match lines {
            _ if !has_more => {}
            0 => note(format!(
                "line {first} is cut after {} bytes, and {rest}; read the rest of it with run, or continue \
                 with offset {}",
                shown.len(),
                first + 1
            )),
            _ => note(format!(
                "lines {first} to {} are shown, and {rest}; continue with offset {}",
                first + lines - 1,
                first + lines
            )),
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answer must not depend on how the file arrives.
    fn read(content: &str, first: u64, limit: u64) -> String {
        let [answer, other] = [1, 5000].map(|piece| {
            let mut page = Page::new(first, limit);
            for piece in content.as_bytes().chunks(piece) {
                if !page.has_more {
                    page.push(piece);
                }
            }
            page.into_text(content.len() as u64).unwrap_or_else(|error| error.to_string())
        });
        assert_eq!(answer, other);
        answer
    }

    #[test]
    fn a_notice_comes_only_if_something_follows() {
        assert_eq!(read("a\r\nb\nc", 1, 3), "a\r\nb\nc");
        assert_eq!(read("a\nb\n", 2, 1), "b\n");
        let cut = "b\n[lines 2 to 2 are shown, and 2 more bytes follow; continue with offset 3]";
        assert_eq!(read("a\nb\nc\n", 2, 1), cut);
    }

    #[test]
    fn an_offset_past_the_end_is_told_from_an_empty_file() {
        assert_eq!(read("", 1, 1), "[the file is empty]");
        for content in ["a\nb", "a\nb\n"] {
            assert!(read(content, 3, u64::MAX).ends_with("the file ends with line 2"));
        }
    }

    #[test]
    fn a_line_is_cut_only_if_it_does_not_fit_alone() {
        let content = format!("a\n{}\nz", "€".repeat(MAX_BYTES));
        assert!(read(&content, 1, 9).starts_with("a\n[lines 1 to 1 are shown"));
        assert!(read(&content, 2, 9).contains("€\n[line 2 is cut after 65535 bytes"));
        assert_eq!(read(&content, 3, 9), "z");
    }
}
