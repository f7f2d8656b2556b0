//! The tools. Each module describes its tools to the model, reads their arguments and does their work.

mod arguments;
mod browser;
mod edit;
mod history;
mod list;
mod read;
mod run;
mod run_code;
mod write;

use std::sync::Arc;

use arguments::Arguments;
use rmcp::model::{CallToolResult, ContentBlock, JsonObject, Tool, ToolAnnotations};
use serde_json::{Value, json};
use thawbox_sandbox::Sandbox;

use crate::Error;
use crate::workspace::Workspace;

const PATH: &str = "Absolute, or relative to the home folder";

#[derive(Clone, Copy)]
pub enum Kind {
    Run,
    RunCode,
    Read,
    Write,
    Edit,
    List,
    Checkpoint,
    Rollback,
    Browser(browser::Action),
}

impl Kind {
    /// The tools of a sandbox that has a browser, or has none.
    pub fn all(has_browser: bool) -> Vec<Self> {
        let usual = [
            Self::Run,
            Self::RunCode,
            Self::Read,
            Self::Write,
            Self::Edit,
            Self::List,
            Self::Checkpoint,
            Self::Rollback,
        ];
        usual
            .into_iter()
            .chain(browser::Action::ALL.map(Self::Browser).into_iter().filter(|_| has_browser))
            .collect()
    }

    pub fn describe(self) -> Tool {
        let tool = match self {
            Self::Run => run::describe(),
            Self::RunCode => run_code::describe(),
            Self::Read => read::describe(),
            Self::Write => write::describe(),
            Self::Edit => edit::describe(),
            Self::List => list::describe(),
            Self::Checkpoint => history::describe_checkpoint(),
            Self::Rollback => history::describe_rollback(),
            Self::Browser(action) => action.describe(),
        };
        let only_reads = matches!(self, Self::Read | Self::List | Self::Browser(browser::Action::Screenshot));
        // Only code and pages can reach beyond the sandbox and its folders.
        let hints = ToolAnnotations::new()
            .read_only(only_reads)
            .destructive(!only_reads && !matches!(self, Self::Checkpoint))
            .idempotent(only_reads || matches!(self, Self::Write | Self::Rollback))
            .open_world(matches!(self, Self::Run | Self::RunCode | Self::Browser(_)));
        tool.annotate(hints)
    }

    /// `cancelled` is ready once the client no longer wants the result.
    pub async fn call(
        self,
        workspace: &Workspace,
        arguments: JsonObject,
        cancelled: impl Future<Output = ()>,
    ) -> Result<CallToolResult, Error> {
        let arguments = Arguments::new(&self.describe(), arguments)?;
        let text = match self {
            Self::Run => return run::call(workspace, arguments, cancelled).await,
            Self::RunCode => return run_code::call(workspace, arguments, cancelled).await,
            Self::Read => return read::call(workspace, arguments, cancelled).await,
            Self::Browser(action) => return action.call(workspace, arguments, cancelled).await,
            Self::Write => write::call(workspace, arguments, cancelled).await,
            Self::Edit => edit::call(workspace, arguments, cancelled).await,
            Self::List => list::call(workspace, arguments, cancelled).await,
            Self::Checkpoint => history::checkpoint(workspace, arguments).await,
            Self::Rollback => history::rollback(workspace, arguments).await,
        };
        Ok(CallToolResult::success(vec![ContentBlock::text(text?)]))
    }
}

fn tool(name: &'static str, description: String, properties: Value, required: &[&str]) -> Tool {
    let schema = [
        ("type", json!("object")),
        ("properties", properties),
        ("required", json!(required)),
        ("additionalProperties", json!(false)),
    ];
    Tool::new(name, description, JsonObject::from_iter(schema.map(|(key, value)| (key.into(), value))))
}

/// Does `work` on the sandbox, and drops it if the call is cancelled.
async fn with_sandbox<T, Work: Future<Output = Result<T, Error>>>(
    workspace: &Workspace,
    cancelled: impl Future<Output = ()>,
    work: impl FnOnce(Arc<Sandbox>) -> Work,
) -> Result<T, Error> {
    let sandbox = workspace.sandbox().await?;
    let error = tokio::select! {
        biased;
        () = cancelled => Error::Cancelled,
        result = work(Arc::clone(&sandbox)) => match result {
            Ok(value) => return Ok(value),
            Err(error) => error,
        },
    };
    Err(workspace.explain(&sandbox, error).await)
}
