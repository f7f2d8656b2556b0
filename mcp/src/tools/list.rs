//! `list_files`.

use std::path::Path;
use std::sync::Arc;

use rmcp::model::Tool;
use serde_json::json;
use thawbox_sandbox::Sandbox;
use thawbox_sandbox::files::{Info, Kind};

use super::arguments::Arguments;
use super::{PATH, tool, with_sandbox};
use crate::Error;
use crate::workspace::Workspace;

const MAX_BYTES: usize = 32 << 10;

pub fn describe() -> Tool {
    let description = format!(
        "List a folder in the sandbox, by name, with one entry on each line: a folder ends with `/`, a file \
         has its size, and a link its target. Hidden files are included. It returns up to {} KiB.",
        MAX_BYTES >> 10
    );
    let properties = json!({
        "path": { "type": "string", "default": ".", "description": PATH },
        "depth": { "type": "integer", "minimum": 1, "default": 1, "description": "Levels of folders" },
    });
    tool("list_files", description, properties, &[])
}

pub async fn call(
    workspace: &Workspace,
    mut arguments: Arguments,
    cancelled: impl Future<Output = ()>,
) -> Result<String, Error> {
    let path = arguments.optional::<String>("path")?.unwrap_or_default();
    let depth = arguments.count("depth")?.unwrap_or(1).try_into().unwrap_or(u32::MAX);
    let work = |sandbox: Arc<Sandbox>| async move { Ok(listing(&sandbox.files().list(path, depth).await?)) };
    with_sandbox(workspace, cancelled, work).await
}

fn listing(entries: &[Info]) -> String {
    let Some(folder) = entries.first().and_then(|first| first.path.parent()) else {
        return "[the folder is empty]".into();
    };
    let mut text = String::new();
    for (shown, entry) in entries.iter().enumerate() {
        let line = line(entry, folder);
        if text.len() + line.len() > MAX_BYTES {
            return format!(
                "{text}[listing cut: {} of {} entries are missing]",
                entries.len() - shown,
                entries.len()
            );
        }
        text += &line;
    }
    text
}

fn line(entry: &Info, folder: &Path) -> String {
    let name = on_one_line(entry.path.strip_prefix(folder).unwrap_or(&entry.path));
    match (&entry.link_target, entry.kind) {
        (Some(target), _) => format!("{name} -> {}\n", on_one_line(target)),
        (None, Kind::Folder) => format!("{name}/\n"),
        (None, _) => format!("{name} ({} bytes)\n", entry.size),
    }
}

fn on_one_line(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.contains(char::is_control) { format!("{text:?}") } else { text.into_owned() }
}
