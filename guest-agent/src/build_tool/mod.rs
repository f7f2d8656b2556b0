//! What the steps of a build need done in a guest whose image may have no shell and no programs.
//!
//! The builder runs it as a command of root's, and always in a guest that has this same agent.

mod mounts;
mod users;

use std::env;
use std::fs::{self, Permissions};
use std::io::{self, BufWriter};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::ExitCode;

use thawbox_copy::{Choice, Destination, Mode, Owner};
use thawbox_guest_protocol::agent::BUILD_TOOL;

use crate::accounts::{Accounts, User};
use crate::failure::invalid;
use crate::helpers;

/// Runs the tool, if this process was started under its name in a guest.
pub fn run_if_called() -> Option<ExitCode> {
    if env::args_os().next()? != BUILD_TOOL || !helpers::is_process_1_the_same() {
        return None;
    }
    let arguments = Vec::from_iter(env::args().skip(1));
    let outcome = run(&Vec::from_iter(arguments.iter().map(String::as_str)));
    Some(outcome.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

/// An empty `owner`, `mode` or `prefix` stands for none.
fn run(arguments: &[&str]) -> io::Result<()> {
    match *arguments {
        ["uncover-run"] => mounts::uncover_run(),
        ["add-user", name] => users::add(name),
        ["create-folder", path, owner, mode] => {
            thawbox_copy::create_folders(path.as_ref(), owner_of(owner)?)?;
            match mode_of(mode)? {
                Some(mode) => fs::set_permissions(path, Permissions::from_mode(mode.apply(0o755, true))),
                None => Ok(()),
            }
        }
        ["pack", ref sources @ ..] => pack(sources),
        // A relative `path` starts from the home of `user`.
        ["unpack", path, user, owner, mode, prefix] => {
            let path =
                if path.starts_with('/') { path.into() } else { format!("{}/{path}", account(user)?.home) };
            let destination = Destination { path: &path, owner: owner_of(owner)?, mode: mode_of(mode)? };
            destination.unpack(io::stdin().lock(), prefix.as_ref())
        }
        ["bind", source, target, access] => mounts::bind(source.as_ref(), target.as_ref(), access == "rw"),
        ["tmpfs", target] => mounts::tmpfs(target.as_ref()),
        ["mount-stdin", target, owner, mode] => {
            let mode = mode_of(mode)?.map_or(0o400, |mode| mode.apply(0, false));
            mounts::file_in_memory(io::stdin().lock(), target.as_ref(), owner_of(owner)?, mode)
        }
        ["unmount-all"] => mounts::undo_all(),
        _ => Err(invalid(format!("the build tool does not know {arguments:?}"))),
    }
}

/// Leaves out what is mounted, such as `/proc` and `/etc/hostname`.
fn pack(sources: &[&str]) -> io::Result<()> {
    let root = Path::new("/");
    let device = root.metadata()?.dev();
    let choose =
        |_: &Path, file: &fs::Metadata| if file.dev() == device { Choice::Take } else { Choice::Skip };
    let mut matches = Vec::new();
    for source in sources {
        matches.extend(thawbox_copy::find(root, source, &choose)?);
    }
    let options = thawbox_copy::PackOptions { root, choose: &choose, keeps_owners: true };
    options.pack(
        &matches,
        BufWriter::with_capacity(1 << 16, fs::File::from(io::stdout().as_fd().try_clone_to_owned()?)),
        &mut io::sink(),
    )
}

fn account(name: &str) -> io::Result<User> {
    Accounts::new("root").resolve(Some(name))
}

/// As in Docker, a number without a group is also the group's.
fn owner_of(text: &str) -> io::Result<Option<Owner>> {
    if let Ok(id) = text.parse() {
        return Ok(Some(Owner { uid: id, gid: id }));
    }
    let user = (!text.is_empty()).then(|| account(text)).transpose()?;
    Ok(user.map(|user| Owner { uid: user.credentials.uid.as_raw(), gid: user.credentials.gid.as_raw() }))
}

fn mode_of(text: &str) -> io::Result<Option<Mode>> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}
