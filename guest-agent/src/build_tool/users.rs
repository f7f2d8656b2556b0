//! Accounts as E2B makes them: with a home, bash and sudo.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::Path;

use thawbox_copy::Owner;

use super::account;
use crate::failure::{Context, invalid};

const FIRST_ID: u32 = 1000;
const MAX_NAME: usize = 32;

/// Leaves an account that exists as it is.
pub fn add(name: &str) -> io::Result<()> {
    if account(name).is_ok() {
        return Ok(());
    }
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if !is_plain
        || name.len() > MAX_NAME
        || !name.starts_with(|first: char| first.is_alphabetic() || first == '_')
    {
        return Err(invalid(format!(
            "{name:?} cannot name an account: use up to {MAX_NAME} letters, digits, _ and -"
        )));
    }
    let [passwd, group] =
        ["/etc/passwd", "/etc/group"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let ids = passwd.lines().chain(group.lines()).filter_map(|line| line.split(':').nth(2)?.parse().ok());
    let taken: Vec<u32> = ids.collect();
    let uid = (FIRST_ID..).find(|id| !taken.contains(id)).unwrap_or(FIRST_ID);
    let own_group = group
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split(':').nth(1)?.parse().ok());
    let gid = own_group.unwrap_or(uid);
    let home = Path::new("/home").join(name);
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    append("/etc/passwd", 0o644, &format!("{name}:x:{uid}:{gid}::{}:{shell}", home.display()))?;
    if own_group.is_none() {
        append("/etc/group", 0o644, &format!("{name}:x:{gid}:"))?;
    }
    append("/etc/shadow", 0o600, &format!("{name}:*:::::::"))?;
    fs::create_dir_all("/etc/sudoers.d")?;
    // Without !fqdn, sudo looks up the sandbox's hostname on every call.
    let rules = format!("Defaults !fqdn\n\"{name}\" ALL=(ALL:ALL) NOPASSWD: ALL");
    append(&format!("/etc/sudoers.d/{name}"), 0o440, &rules)?;
    create_home(&home, Owner { uid, gid }).cannot(format_args!("create {}", home.display()))
}

fn create_home(home: &Path, Owner { uid, gid }: Owner) -> io::Result<()> {
    fs::create_dir_all(home)?;
    chown(home, Some(uid), Some(gid))?;
    for entry in fs::read_dir("/etc/skel").into_iter().flatten().flatten() {
        let copy = home.join(entry.file_name());
        if entry.path().is_file() && !copy.exists() {
            fs::copy(entry.path(), &copy)?;
            chown(&copy, Some(uid), Some(gid))?;
        }
    }
    Ok(())
}

/// `mode` is for a file that has to be created.
fn append(path: &str, mode: u32, line: &str) -> io::Result<()> {
    let is_mid_line = fs::read(path).unwrap_or_default().last().is_some_and(|last| *last != b'\n');
    let file = File::options().create(true).append(true).mode(mode).open(path);
    file.and_then(|mut file| writeln!(file, "{}{line}", if is_mid_line { "\n" } else { "" }))
        .cannot(format_args!("write {path}"))
}
