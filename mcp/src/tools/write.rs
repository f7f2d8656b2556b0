//! `write_file`.

use std::sync::Arc;

use rmcp::model::Tool;
use serde_json::json;
use thawbox_sandbox::Sandbox;

use super::arguments::Arguments;
use super::{PATH, tool, with_sandbox};
use crate::Error;
use crate::workspace::Workspace;

pub fn describe() -> Tool {
    let description = "Write a text file in the sandbox, and create its folders. A file that is there is \
        replaced, and keeps its mode.";
    let properties = json!({
        "path": { "type": "string", "description": PATH },
        "content": { "type": "string", "description": "All of the file's text" },
    });
    tool("write_file", description.into(), properties, &["path", "content"])
}

pub async fn call(
    workspace: &Workspace,
    mut arguments: Arguments,
    cancelled: impl Future<Output = ()>,
) -> Result<String, Error> {
    let path = arguments.text("path")?;
    let content = arguments.required::<String>("content")?;
    let work = |sandbox: Arc<Sandbox>| async move {
        let _guard = workspace.writing.lock().await;
        let written = sandbox.files().write(path, content.as_bytes()).await?;
        Ok(format!("Wrote {} bytes to {}.", content.len(), written.path.display()))
    };
    with_sandbox(workspace, cancelled, work).await
}
