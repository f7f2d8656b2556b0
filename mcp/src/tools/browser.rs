//! The tools of a sandbox from the template `browser`. Each runs that template's `browser` program.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{CallToolResult, ContentBlock, Tool};
use serde::Deserialize;
use serde_json::json;
use thawbox_sandbox::{Command, Event, Sandbox, Stream, printable};

use super::arguments::{Arguments, invalid_argument};
use super::{tool, with_sandbox};
use crate::Error;
use crate::workspace::Workspace;

const TIMEOUT: Duration = Duration::from_secs(240);
const MAX_OUTPUT: usize = 8 << 20;
const RESULT: &str = "It returns the page's URL, title and first text, and a screenshot.";

#[derive(Clone, Copy)]
pub enum Action {
    Navigate,
    Click,
    Type,
    Screenshot,
}

#[derive(Deserialize)]
struct Page {
    url: String,
    title: String,
    text: String,
    png: String,
}

impl Action {
    pub const ALL: [Self; 4] = [Self::Navigate, Self::Click, Self::Type, Self::Screenshot];

    pub fn describe(self) -> Tool {
        let selector =
            |purpose: &str| json!({ "type": "string", "description": format!("A CSS selector {purpose}") });
        let pixels = |edge: &str| json!({ "type": "number", "description": format!("Pixels from the screenshot's {edge}") });
        let (name, purpose, properties, required): (_, _, _, &[_]) = match self {
            Self::Navigate => (
                "browser_navigate",
                "Open a URL in the sandbox's Chromium. Downloads go to ~/Downloads.",
                json!({ "url": { "type": "string", "description": "The address" } }),
                &["url"],
            ),
            Self::Click => (
                "browser_click",
                "Click an element of the page, or a point. Give either selector, or x and y.",
                json!({ "selector": selector("of the element"), "x": pixels("left edge"), "y": pixels("top") }),
                &[],
            ),
            Self::Type => (
                "browser_type",
                "Type text into the page, where the focus is.",
                json!({
                    "text": { "type": "string", "description": "What to type" },
                    "selector": selector("of a field whose text is to be replaced instead"),
                    "submit": { "type": "boolean", "default": false, "description": "Whether to press Enter then" },
                }),
                &["text"],
            ),
            Self::Screenshot => ("browser_screenshot", "Look at the page as it is now.", json!({}), &[]),
        };
        tool(name, format!("{purpose} {RESULT}"), properties, required)
    }

    pub async fn call(
        self,
        workspace: &Workspace,
        arguments: Arguments,
        cancelled: impl Future<Output = ()>,
    ) -> Result<CallToolResult, Error> {
        let command = Command::new(self.argv(arguments)?).timeout(TIMEOUT);
        let Page { url, title, text, png } =
            with_sandbox(workspace, cancelled, |sandbox| run(sandbox, command)).await?;
        let text = ContentBlock::text(format!("URL: {url}\nTitle: {title}\n\n{text}"));
        Ok(CallToolResult::success(vec![text, ContentBlock::image(png, "image/png")]))
    }

    fn argv(self, mut arguments: Arguments) -> Result<Vec<String>, Error> {
        let selector =
            arguments.optional::<String>("selector")?.map(|selector| format!("--selector={selector}"));
        let (action, rest) = match self {
            Self::Navigate => ("navigate", vec!["--".into(), arguments.text("url")?]),
            Self::Click => match (selector, arguments.optional::<f64>("x")?, arguments.optional::<f64>("y")?)
            {
                (Some(selector), None, None) => ("click", vec![selector]),
                (None, Some(x), Some(y)) => ("click", vec!["--at".into(), x.to_string(), y.to_string()]),
                _ => return Err(invalid_argument("selector", "give either it, or both x and y")),
            },
            Self::Type => {
                let submit = (arguments.optional("submit")? == Some(true)).then(|| "--submit".into());
                let text = ["--".into(), arguments.required("text")?];
                ("type", selector.into_iter().chain(submit).chain(text).collect())
            }
            Self::Screenshot => ("show", Vec::new()),
        };
        Ok(["browser", action, "--png"].map(String::from).into_iter().chain(rest).collect())
    }
}

async fn run(sandbox: Arc<Sandbox>, command: Command) -> Result<Page, Error> {
    let mut process = sandbox.exec(&command).await?;
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    while stdout.len() + stderr.len() <= MAX_OUTPUT {
        match process.next().await? {
            Event::Output(Stream::Stdout, bytes) => stdout.extend(bytes),
            Event::Output(_, bytes) => stderr.extend(bytes),
            Event::Exited(exit) if exit.code == 0 => {
                return serde_json::from_slice(&stdout).map_err(|cause| Error::Browser(cause.to_string()));
            }
            Event::Exited(_) if stderr.is_empty() => return Err(Error::Browser("it does not answer".into())),
            Event::Exited(_) => {
                let message = String::from_utf8_lossy(&stderr);
                return Err(Error::Browser(printable(message.trim().trim_start_matches("browser: "))));
            }
            _ => {}
        }
    }
    Err(Error::Browser(format!("its screenshot has more than {} MiB", MAX_OUTPUT >> 20)))
}
