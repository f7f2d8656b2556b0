//! `checkpoint` and `rollback`.

use rmcp::model::Tool;
use serde_json::json;

use super::arguments::{Arguments, invalid_argument};
use super::tool;
use crate::Error;
use crate::workspace::Workspace;

const MAX_NAME: usize = 64;
const NOT_COVERED: &str = "Files on writable volumes (folders shared by the host) and on S3 mounts are not \
    rolled back, nor is anything that was sent over the network.";

pub fn describe_checkpoint() -> Tool {
    let description = format!(
        "Save the sandbox's files, memory and running processes, so that rollback can return to them. The \
         sandbox carries on. {NOT_COVERED}"
    );
    let properties = json!({
        "name": {
            "type": "string",
            "minLength": 1,
            "maxLength": MAX_NAME,
            "description": "A checkpoint that has this name is replaced. The default is a new name",
        },
    });
    tool("checkpoint", description, properties, &[])
}

pub fn describe_rollback() -> Tool {
    let description = format!(
        "Return the sandbox's files, memory and running processes to a checkpoint, and discard all that has \
         happened since. Every checkpoint stays, and can be used again. {NOT_COVERED}"
    );
    let properties = json!({
        "name": { "type": "string", "description": "The default is the checkpoint that was saved last" },
    });
    tool("rollback", description, properties, &[])
}

pub async fn checkpoint(workspace: &Workspace, mut arguments: Arguments) -> Result<String, Error> {
    let name = arguments.optional::<String>("name")?;
    if name.as_ref().is_some_and(|name| !(1..=MAX_NAME).contains(&name.chars().count())) {
        return Err(invalid_argument("name", format!("it must have from 1 to {MAX_NAME} characters")));
    }
    Ok(format!("Saved the checkpoint {:?}.", workspace.checkpoint(name).await?))
}

pub async fn rollback(workspace: &Workspace, mut arguments: Arguments) -> Result<String, Error> {
    let (name, warning) = workspace.rollback(arguments.optional::<String>("name")?.as_deref()).await?;
    let warning = warning.map(|warning| format!(" Warning: {warning}")).unwrap_or_default();
    Ok(format!("Rolled back to the checkpoint {name:?}.{warning}"))
}
