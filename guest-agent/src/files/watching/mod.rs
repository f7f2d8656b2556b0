//! Collects what happens in a folder, and hands it over when the host polls.

mod tree;

use std::io::{self, BufWriter};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use thawbox_guest_protocol::files::{ChangeKind, Message, Watch};
use thawbox_protocol::message;
pub use tree::Tree;

use super::info::{bytes, describe};
use crate::accounts::Names;
use crate::connection::Connection;
use crate::failure::invalid;

/// Returns when the connection ends, or the watch fails.
pub fn serve(connection: &mut Connection, root: &Path, watch: Watch, names: &Names) -> io::Result<()> {
    let mut tree = Tree::watch(root, watch)?;
    message::send(connection, &Message::End)?;
    let answer = |connection: &mut Connection, tree: &mut Tree| {
        let mut output = BufWriter::new(connection);
        for (name, kind) in tree.take_changes() {
            let wants_info = watch.with_info && !matches!(kind, ChangeKind::Remove | ChangeKind::Rename);
            let info = wants_info.then(|| describe(&tree.path_of(&name), names).ok()).flatten();
            let name = if name.as_os_str().is_empty() { ".".into() } else { name };
            message::send(&mut output, &Message::Change { name: bytes(name), kind, info })?;
        }
        super::finish(output)
    };

    let mut owes_answer = false;
    loop {
        let request = connection.try_receive()?;
        // This comes second, so an answer has all that happened before its poll.
        tree.read_events()?;
        if owes_answer && (request.is_some() || tree.has_changes()) {
            answer(connection, &mut tree)?;
            owes_answer = false;
        }
        match request.map(|body| message::decode(&body)).transpose()? {
            Some(Message::Poll { wait: true }) => owes_answer = true,
            Some(Message::Poll { wait: false }) => answer(connection, &mut tree)?,
            Some(_) => return Err(invalid("the host has sent something other than a poll")),
            None => {
                let mut sources = [PollFd::new(connection, PollFlags::IN), PollFd::new(&tree, PollFlags::IN)];
                retry_on_intr(|| poll(&mut sources, None))?;
            }
        }
    }
}
