//! Brings the commits that a guest has made on a copy-on-write volume to the host.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use thawbox_api::config::volume::protected;
use thawbox_api::error::{host_error, protocol_error, system_error};
use thawbox_client::Client;
use thawbox_guest_protocol::agent::Stream;
use thawbox_patch::{MAX_PACK_BYTES, Repository, is_object_id};
use thawbox_vmm_client::spawn_blocking;

use crate::diff::cow_volume;
use crate::{Command, Error, Event, Fetched, printable};

/// For each run of git in the guest.
const TIMEOUT: Duration = Duration::from_secs(600);
/// The most that git may print in the guest, other than a pack.
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Which commits to bring to the host, and what to call them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct FetchOptions {
    /// The volume's path in the guest. It may be left out if there is only one copy-on-write volume.
    pub target: Option<PathBuf>,
    /// A branch, tag or commit in the guest. The default is its `HEAD`.
    pub revision: Option<String>,
    /// The branch to make on the host. The default is `thawbox/ID`.
    pub branch: Option<String>,
}

pub async fn fetch(sandbox: &Client, options: &FetchOptions) -> Result<Fetched, Error> {
    let volume = cow_volume(sandbox, options.target.as_deref()).await?;
    let branch = options.branch.clone().unwrap_or_else(|| format!("thawbox/{}", sandbox.id()));
    let source = volume.source.clone();
    let repository = spawn_blocking(move || Repository::find(&source)).await.map_err(host_error)?;
    let git = GuestGit { sandbox, folder: &volume.target };

    let revision = format!("{}^{{commit}}", options.revision.as_deref().unwrap_or("HEAD"));
    let commit = git.text(&["rev-parse", "--verify", "--end-of-options", &revision], "").await?;
    let commit = Some(commit.trim_end().to_owned()).filter(|commit| is_object_id(commit));
    let commit = commit.ok_or_else(|| protocol_error("guest"))?;
    let checking = (repository.clone(), branch.clone(), commit.clone());
    let tips = spawn_blocking(move || {
        let (repository, branch, commit) = checking;
        repository.check_branch(&branch, &commit).and_then(|()| repository.tips())
    });
    // It prints more than an id for each that the guest lacks.
    let known =
        git.text(&["cat-file", "--batch-check=%(objectname)"], &tips.await.map_err(host_error)?).await?;
    let mut wanted = format!("{commit}\n--not\n");
    wanted.extend(known.lines().filter(|line| is_object_id(line)).flat_map(|line| [line, "\n"]));

    let mut pack = tempfile::tempfile().map_err(system_error("make a temporary file"))?;
    let packing = ["pack-objects", "--quiet", "--revs", "--stdout", "--delta-base-offset"];
    git.run(&packing, &wanted, &mut pack, MAX_PACK_BYTES).await?;
    let protected = protected(&volume);
    spawn_blocking(move || repository.import(pack, &commit, &branch, &protected)).await.map_err(host_error)
}

/// git in the guest. It is no more trusted than the rest of the guest.
struct GuestGit<'a> {
    sandbox: &'a Client,
    folder: &'a Path,
}

impl GuestGit<'_> {
    async fn text(&self, arguments: &[&str], input: &str) -> Result<String, Error> {
        let mut output = Vec::new();
        self.run(arguments, input, &mut output, MAX_TEXT_BYTES).await?;
        Ok(String::from_utf8_lossy(&output).into())
    }

    async fn run(
        &self,
        arguments: &[&str],
        input: &str,
        output: &mut impl Write,
        limit: u64,
    ) -> Result<(), Error> {
        let argv = ["git", "-c", "safe.directory=*"].iter().chain(arguments).map(OsStr::new);
        let mut process =
            self.sandbox.exec(&Command::new(argv).dir(self.folder).stdin().timeout(TIMEOUT)).await?;
        let stdin = process.take_stdin();
        let feed = async {
            // If git does not take it all, its exit status says why.
            if let Some(mut stdin) = stdin {
                stdin.write(input.as_bytes()).await?;
                stdin.close().await?;
            }
            io::Result::Ok(())
        };
        let collect = async {
            let mut length = 0;
            let mut messages = Vec::new();
            while length <= limit {
                match process.next().await? {
                    Event::Output(stream, bytes) => {
                        length += bytes.len() as u64;
                        match stream {
                            Stream::Stdout => {
                                output.write_all(&bytes).map_err(system_error("write a temporary file"))?
                            }
                            Stream::Stderr if messages.len() as u64 <= MAX_TEXT_BYTES => {
                                messages.extend(bytes)
                            }
                            Stream::Stderr => {}
                        }
                    }

                    Event::Exited(exit) if exit.code == 0 => return Ok(()),
                    Event::Exited(exit) => {
                        let cause = printable(String::from_utf8_lossy(&messages).trim_end());
                        let command = arguments[0];
                        let code = exit.code;
                        return Err(Error::Guest(format!(
                            "`git {command}` exited with {code} in the guest: {cause}"
                        )));
                    }
                    _ => return Err(protocol_error("guest")),
                }
            }
            Err(Error::Guest(format!(
                "`git {}` in the guest exceeded the limit of {limit} bytes",
                arguments[0]
            )))
        };
        tokio::pin!(collect);
        tokio::select! {
            outcome = &mut collect => outcome,
            _ = feed => collect.await,
        }
    }
}
