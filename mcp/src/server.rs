//! The protocol's side of the tools.

use std::sync::Arc;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};

use crate::tools::Kind;
use crate::workspace::Workspace;

const INSTRUCTIONS: &str = "These tools act on one disposable Linux virtual machine, whose files and \
    processes last from call to call until this client disconnects. It reaches only the network hosts and \
    the folders that its operator has allowed. Call checkpoint before a risky step, and rollback to undo it.";

pub struct Server(pub Arc<Workspace>);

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
        Ok(ListToolsResult::with_all_items(Kind::ALL.map(Kind::describe).into()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown = || ErrorData::invalid_params(format!("there is no tool {:?}", request.name), None);
        let kind =
            Kind::ALL.into_iter().find(|kind| kind.describe().name == request.name).ok_or_else(unknown)?;
        let result = kind.call(&self.0, request.arguments.unwrap_or_default(), context.ct.cancelled()).await;
        Ok(result
            .unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(error.to_string())]))
            .into())
    }
}
