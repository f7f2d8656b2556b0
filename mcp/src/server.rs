//! The protocol's side of the tools.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use tokio::sync::Semaphore;

use crate::Error;
use crate::tools::Kind;
use crate::workspace::Workspace;

const INSTRUCTIONS: &str = "These tools act on one disposable Linux virtual machine, whose files and \
    processes last from call to call until this client disconnects. It reaches only the network hosts and \
    the folders that its operator has allowed. Call checkpoint before a risky step, and rollback to undo it.";

/// How many tool calls may be under way. Each holds its arguments, and a connection to the guest.
const MAX_CALLS: usize = 128;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

pub struct Server {
    workspace: Arc<Workspace>,
    tools: Vec<Kind>,
    calls: Semaphore,
}

impl Server {
    pub fn new(workspace: Arc<Workspace>, has_browser: bool) -> Self {
        Self { workspace, tools: Kind::all(has_browser), calls: Semaphore::new(MAX_CALLS) }
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("thawbox", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.iter().map(|kind| kind.describe()).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown = || ErrorData::invalid_params(format!("there is no tool {:?}", request.name), None);
        let kind = self.tools.iter().find(|kind| kind.describe().name == request.name).ok_or_else(unknown)?;
        let arguments = request.arguments.unwrap_or_default();
        let result = match self.calls.try_acquire() {
            Ok(_permit) => tokio::select! {
                result = kind.call(&self.workspace, arguments, context.ct.cancelled()) => result,
                never = report_progress(&context) => match never {},
            },
            Err(_) => Err(Error::TooManyCalls(MAX_CALLS)),
        };
        Ok(result
            .unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(error.to_string())]))
            .into())
    }
}

/// Tells a client that has asked for it how long its call has run, which can keep it from giving up.
async fn report_progress(context: &RequestContext<RoleServer>) -> Infallible {
    let began = Instant::now();
    while let Some(token) = context.meta.get_progress_token() {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let seconds = began.elapsed().as_secs();
        let mut progress = ProgressNotificationParam::new(token, seconds as f64);
        progress.message = Some(format!("running for {seconds} s"));
        if context.peer.notify_progress(progress).await.is_err() {
            break;
        }
    }
    std::future::pending().await
}
