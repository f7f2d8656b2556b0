//! Runs commands on an emulated host itself, whose init takes them as a guest's agent does.

use std::pin::Pin;
use std::sync::Arc;

use thawbox_api::error::{Error, host_error, system_error};
use thawbox_guest_protocol::agent::{self, Op, Request};
use thawbox_protocol::message::asynchronous::send;
use thawbox_supervisor::Node;
use tokio::net::UnixStream;

use crate::{Agent, Endpoint};

struct EmulatedHost {
    node: Node,
    is_confined: bool,
}

impl Agent {
    /// The init of the confined host, on which sandboxes run, or else of the one that sees this machine's files.
    pub fn of_emulated_host(node: &Node, is_confined: bool) -> Self {
        Self(Arc::new(EmulatedHost { node: node.clone(), is_confined }))
    }
}

impl Endpoint for EmulatedHost {
    fn request(&self, op: Op) -> Pin<Box<dyn Future<Output = Result<UnixStream, Error>> + Send + '_>> {
        Box::pin(async {
            let emulator =
                if self.is_confined { self.node.emulator() } else { self.node.emulator().unconfined() };
            let mut stream = emulator.connect(&*self.node.progress).await.map_err(host_error)?;
            let request = Request { version: agent::VERSION, init: None, op };
            send(&mut stream, &request).await.map_err(system_error("talk to the emulated host"))?;
            Ok(stream)
        })
    }

    fn diagnose(&self) -> Pin<Box<dyn Future<Output = Option<Error>> + Send + '_>> {
        Box::pin(async { Some(Error::Supervisor("the emulated host has stopped".into())) })
    }
}
