//! `run_code`.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{CallToolResult, ContentBlock, Tool};
use serde_json::{Value, json};
use thawbox_builder::code_interpreter;
use thawbox_sandbox::Sandbox;

use super::arguments::Arguments;
use super::run::{DEFAULT_SECONDS, MAX_SECONDS, timeout_seconds};
use super::{tool, with_sandbox};
use crate::Error;
use crate::clip::Clip;
use crate::workspace::Workspace;

const MAX_PICTURES: usize = 8;
/// In base64.
const MAX_PICTURE_BYTES: usize = 7 << 20;

/// What a cell has shown so far.
#[derive(Default)]
struct Shown {
    text: Clip,
    pictures: Vec<ContentBlock>,
    has_failed: bool,
}

pub fn describe() -> Tool {
    let description = format!(
        "Run a cell of code, as in a notebook: variables and imports last from call to call. It returns what the \
         cell prints, the value of its last expression, and up to {MAX_PICTURES} charts or other pictures. Python has \
         pandas, numpy, matplotlib, scipy and scikit-learn. It works only if the sandbox was started from the \
         template {}.",
        code_interpreter::NAME
    );
    let properties = json!({
        "code": { "type": "string", "description": "The cell" },
        "language": { "type": "string", "enum": ["python", "javascript", "bash"], "default": "python" },
        "timeout": {
            "type": "number",
            "exclusiveMinimum": 0,
            "maximum": MAX_SECONDS,
            "default": DEFAULT_SECONDS,
            "description": "Seconds after which the cell is interrupted",
        },
    });
    tool("run_code", description, properties, &["code"])
}

pub async fn call(
    workspace: &Workspace,
    mut arguments: Arguments,
    cancelled: impl Future<Output = ()>,
) -> Result<CallToolResult, Error> {
    let cell =
        json!({ "code": arguments.text("code")?, "language": arguments.optional::<String>("language")? });
    let seconds = timeout_seconds(&mut arguments)?;
    let work = |sandbox: Arc<Sandbox>| async move {
        let mut shown = Shown::default();
        let mut add = |event| shown.add(&event);
        let running = code_interpreter::execute(Sandbox::as_ref(&sandbox), &cell, &mut add);
        match tokio::time::timeout(Duration::from_secs_f64(seconds), running).await {
            Ok(ran) => ran?,
            Err(_) => {
                shown.line(&format!("[interrupted by its timeout of {seconds} s]"));
                shown.has_failed = true;
            }
        }
        Ok(shown)
    };
    let Shown { text, pictures, has_failed } = with_sandbox(workspace, cancelled, work).await?;
    let text = Some(text.into_text()).filter(|text| !text.is_empty()).unwrap_or("[no output]".into());
    let mut result = CallToolResult::success([vec![ContentBlock::text(text)], pictures].concat());
    result.is_error = Some(has_failed);
    Ok(result)
}

impl Shown {
    fn add(&mut self, event: &Value) {
        let field = |name: &str| event[name].as_str().unwrap_or_default();
        match field("type") {
            "stdout" | "stderr" => self.text.push(field("text").as_bytes()),
            "error" => {
                self.has_failed = true;
                let summary = format!("{}: {}", field("name"), field("value"));
                self.line(field("traceback"));
                if !field("traceback").contains(&summary) {
                    self.line(&summary);
                }
            }
            "result" => {
                self.line(field("text"));
                let Some(kind) = ["png", "jpeg"].into_iter().find(|kind| !field(kind).is_empty()) else {
                    return;
                };
                if self.pictures.len() < MAX_PICTURES && field(kind).len() <= MAX_PICTURE_BYTES {
                    self.pictures
                        .push(ContentBlock::image(field(kind).replace('\n', ""), format!("image/{kind}")));
                } else {
                    self.line("[a picture is left out, since it is too large or one too many]");
                }
            }
            _ => {}
        }
    }

    fn line(&mut self, text: &str) {
        if !text.is_empty() {
            self.text.push(format!("{}\n", text.trim_end()).as_bytes());
        }
    }
}
