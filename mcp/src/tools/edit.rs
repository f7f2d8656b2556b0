//! `edit_file`. It works on bytes, so whatever it does not replace stays as it is, in any encoding.

use std::sync::Arc;

use memchr::{memchr_iter, memmem};
use rmcp::model::Tool;
use serde_json::json;
use thawbox_sandbox::Sandbox;

use super::arguments::{Arguments, invalid_argument};
use super::read::is_binary;
use super::{PATH, tool, with_sandbox};
use crate::Error;
use crate::workspace::Workspace;

const MAX_BYTES: usize = 16 << 20;

struct Edit {
    path: String,
    old: String,
    new: String,
    replace_all: bool,
}

pub fn describe() -> Tool {
    let description = "Replace exact text in a file in the sandbox. It fails, and changes nothing, unless \
        old_text occurs exactly once or replace_all is set. In a file whose lines all end with CRLF, plain \
        line breaks stand for CRLF.";
    let properties = json!({
        "path": { "type": "string", "description": PATH },
        "old_text": { "type": "string", "minLength": 1, "description": "The exact text to replace" },
        "new_text": { "type": "string", "description": "What to put in its place" },
        "replace_all": { "type": "boolean", "default": false, "description": "Replace every occurrence" },
    });
    tool("edit_file", description.into(), properties, &["path", "old_text", "new_text"])
}

pub async fn call(
    workspace: &Workspace,
    mut arguments: Arguments,
    cancelled: impl Future<Output = ()>,
) -> Result<String, Error> {
    let edit = Edit {
        path: arguments.text("path")?,
        old: arguments.text("old_text")?,
        new: arguments.required("new_text")?,
        replace_all: arguments.optional("replace_all")?.unwrap_or(false),
    };
    if edit.old == edit.new {
        return Err(invalid_argument("new_text", "it is the same as old_text"));
    }
    let work = |sandbox: Arc<Sandbox>| async move {
        let _guard = workspace.writing.lock().await;
        let mut reader = sandbox.files().open(&edit.path).await?;
        let mut content = Vec::new();
        while let Some(piece) = reader.next().await? {
            content.extend(piece);
            edit.check_size(content.len())?;
        }
        let (edited, count) = edit.apply(&content)?;
        let mut writer = sandbox.files().create(&edit.path, &reader.info().labels).await?;
        writer.write(&edited).await?;
        let path = writer.finish().await?.path;
        let plural = if count == 1 { "" } else { "s" };
        Ok(format!("Replaced {count} occurrence{plural} in {}.", path.display()))
    };
    with_sandbox(workspace, cancelled, work).await
}

impl Edit {
    /// Returns the new content, and the number of replacements.
    fn apply(&self, content: &[u8]) -> Result<(Vec<u8>, usize), Error> {
        if is_binary(content) {
            return Err(Error::Binary(self.path.clone(), content.len() as u64));
        }
        // Whoever writes a CR into the old text knows of the line endings, and may mean to change them.
        let converts = has_only_crlf(content) && !self.old.contains('\r');
        let [old, new] = [&self.old, &self.new].map(|text| {
            if converts { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text.clone() }
        });
        let first = memmem::find(content, old.as_bytes()).ok_or_else(|| Error::NoMatch(self.path.clone()))?;
        let count = memmem::find_iter(content, &old).count();
        // A second occurrence may overlap the first, and is then not counted.
        if !self.replace_all && memmem::find(&content[first + 1..], old.as_bytes()).is_some() {
            return Err(Error::Ambiguous(self.path.clone(), count.max(2)));
        }
        self.check_size((content.len() - count * old.len()).saturating_add(count.saturating_mul(new.len())))?;
        let mut edited = Vec::new();
        let mut copied = 0;
        for start in memmem::find_iter(content, &old) {
            edited.extend_from_slice(&content[copied..start]);
            edited.extend_from_slice(new.as_bytes());
            copied = start + old.len();
        }
        edited.extend_from_slice(&content[copied..]);
        Ok((edited, count))
    }

    fn check_size(&self, size: usize) -> Result<(), Error> {
        if size > MAX_BYTES { Err(Error::TooLarge(self.path.clone(), MAX_BYTES >> 20)) } else { Ok(()) }
    }
}

fn has_only_crlf(content: &[u8]) -> bool {
    content.contains(&b'\n') && memchr_iter(b'\n', content).all(|end| content[..end].ends_with(b"\r"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edit(content: &[u8], old: &str, new: &str, replace_all: bool) -> Result<Vec<u8>, Error> {
        let edit = Edit { path: "file".into(), old: old.into(), new: new.into(), replace_all };
        edit.apply(content).map(|(edited, _)| edited)
    }

    #[test]
    fn line_breaks_follow_a_crlf_file_unless_the_old_text_spells_them_out() {
        assert_eq!(edit(b"a\r\nb\r\n", "a\nb", "x\ny\r\nz", false).unwrap(), b"x\r\ny\r\nz\r\n");
        assert_eq!(edit(b"a\r\nb\r\n", "\r\n", "\n", true).unwrap(), b"a\nb\n");
        assert_eq!(edit(b"a\r\nb\n", "b", "x\ny", false).unwrap(), b"a\r\nx\ny\n");
    }

    #[test]
    fn occurrences_that_overlap_are_ambiguous() {
        assert!(matches!(edit(b"aaa", "aa", "b", false), Err(Error::Ambiguous(_, 2))));
        assert_eq!(edit(b"aaa", "aa", "b", true).unwrap(), b"ba");
    }

    #[test]
    fn utf_16_and_a_result_that_is_too_large_are_refused() {
        assert!(matches!(edit(b"\xff\xfea\0", "a", "bc", false), Err(Error::Binary(..))));
        assert!(matches!(edit(&[b'a'; 5000], "a", &"b".repeat(5000), true), Err(Error::TooLarge(..))));
    }
}
