//! Users and groups, read straight from `/etc/passwd` and `/etc/group`. An image may have neither.

use std::collections::HashMap;
use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex};

use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use thawbox_protocol::lock;

use crate::failure::{Context, invalid};
use crate::threads;

const FILES: [&str; 2] = ["/etc/passwd", "/etc/group"];
/// How much of each file is read.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// How much of a name a file's description has.
const MAX_NAME_LENGTH: usize = 256;
/// Stands in where the image has no such line.
const ROOT: &str = "root:x:0:0::/root:/bin/sh";

/// Who a command runs as.
#[derive(Debug, PartialEq)]
pub struct User {
    /// The uid in decimal, if it has no account.
    pub name: String,
    pub home: String,
    pub shell: String,
    pub credentials: Credentials,
}

impl User {
    /// `path`, starting from the user's home if it is relative.
    pub fn locate(&self, path: &[u8]) -> Vec<u8> {
        if path.starts_with(b"/") {
            path.to_vec()
        } else {
            [self.home.trim_end_matches('/').as_bytes(), b"/", path].concat()
        }
    }

    /// Runs `work` on a thread that becomes this user and ends with it, so no thread has to regain its
    /// privileges. If it is `privileged`, permission bits do not stop it.
    pub fn run_as<T: Send>(
        &self,
        privileged: bool,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let assume = if privileged { Credentials::assume_privileged } else { Credentials::assume };
        threads::run_and_join(|| {
            assume(&self.credentials).cannot(format_args!("act as {}", self.name))?;
            work()
        })
    }
}

/// The ids that the kernel checks.
#[derive(Debug, PartialEq)]
pub struct Credentials {
    /// The user's.
    pub uid: Uid,
    /// The group's.
    pub gid: Gid,
    /// Those of the other groups.
    pub groups: Vec<Gid>,
}

impl Credentials {
    /// Gives them to the calling thread alone, for good.
    pub fn assume(&self) -> rustix::io::Result<()> {
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_res_gid(self.gid, self.gid, self.gid)?;
        thread::set_thread_res_uid(self.uid, self.uid, self.uid)
    }

    /// As [`Self::assume`], but keeps root's access to files.
    fn assume_privileged(&self) -> rustix::io::Result<()> {
        if self.uid.is_root() {
            return self.assume();
        }
        thread::set_keep_capabilities(true)?;
        self.assume()?;
        let kept = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
        let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
        thread::set_capabilities(None, sets)
    }
}

/// What ids are called. An id without a name is written in decimal.
#[derive(Default)]
pub struct Names {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl Names {
    pub fn user(&self, uid: u32) -> String {
        self.users.get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }

    pub fn group(&self, gid: u32) -> String {
        self.groups.get(&gid).cloned().unwrap_or_else(|| gid.to_string())
    }
}

/// Changes whenever a file does: its inode, size and time of change.
type Stamp = Option<(u64, i64, i64, u64)>;

/// The guest's accounts.
pub struct Accounts {
    default_name: &'static str,
    cache: Mutex<Option<([Stamp; 2], Arc<Tables>)>>,
}

impl Accounts {
    /// The default user is `default_name` where that account exists, and otherwise root.
    pub fn new(default_name: &'static str) -> Self {
        Self { default_name, cache: Mutex::default() }
    }

    /// Saves reading the files until they change. Two changes within one tick of the clock can have the same
    /// stamp, so this is only for moments when no command runs.
    pub fn cache_tables(&self) {
        let copy = (FILES.map(stamp), Arc::new(Tables::read()));
        *lock(&self.cache) = Some(copy);
    }

    /// Looks up `NAME` or `UID`, optionally followed by `:GROUP` or `:GID`.
    pub fn resolve(&self, wanted: Option<&str>) -> io::Result<User> {
        let tables = self.tables();
        match wanted {
            Some(wanted) => tables.resolve(wanted),
            None => tables.resolve(self.default_name).or_else(|_| tables.resolve("0")),
        }
    }

    pub fn names(&self) -> Names {
        let tables = self.tables();
        let mut names = Names::default();
        let shorten = |name: &str| name.chars().take(MAX_NAME_LENGTH).collect();
        for account in tables.passwd.lines().chain([ROOT]).filter_map(Account::parse) {
            names.users.entry(account.uid).or_insert_with(|| shorten(account.name));
        }
        for (name, gid, _) in tables.groups().chain([("root", 0, "")]) {
            names.groups.entry(gid).or_insert_with(|| shorten(name));
        }
        names
    }

    fn tables(&self) -> Arc<Tables> {
        let cache = lock(&self.cache).clone();
        match cache {
            Some((stamps, tables)) if stamps == FILES.map(stamp) => tables,
            _ => Arc::new(Tables::read()),
        }
    }
}

fn stamp(path: &str) -> Stamp {
    rustix::fs::stat(path).ok().map(|file| (file.st_ino, file.st_size, file.st_ctime, file.st_ctime_nsec))
}

struct Tables {
    passwd: String,
    group: String,
}

impl Tables {
    fn read() -> Self {
        let [passwd, group] = FILES.map(|path| {
            let mut bytes = Vec::new();
            let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
            // A file that cannot be read lists nobody.
            let _ = file.and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Self { passwd, group }
    }

    fn resolve(&self, wanted: &str) -> io::Result<User> {
        let (user, group) =
            wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
        let accounts = || self.passwd.lines().chain([ROOT]).filter_map(Account::parse);
        let account = match id(user) {
            // As in Docker, a uid without an account is in root's group.
            Some(uid) => accounts().find(|account| account.uid == uid).or(Some(Account {
                name: user,
                uid,
                gid: 0,
                home: "",
                shell: "",
            })),
            None => accounts().find(|account| account.name == user),
        };
        let account = account.ok_or_else(|| invalid(format!("the guest has no user {user:?}")))?;

        let gid = group.map_or(Ok(account.gid), |group| self.group_id(group))?;
        let mut groups = vec![Gid::from_raw(gid)];
        if group.is_none() {
            let joined =
                self.groups().filter(|(_, _, members)| members.split(',').any(|name| name == account.name));
            groups.extend(joined.filter(|(_, other, _)| *other != gid).map(|(_, gid, _)| Gid::from_raw(gid)));
        }
        let or = |field: &str, default: &str| if field.is_empty() { default } else { field }.to_owned();
        Ok(User {
            name: account.name.to_owned(),
            home: or(account.home, "/"),
            shell: or(account.shell, "/bin/sh"),
            credentials: Credentials { uid: Uid::from_raw(account.uid), gid: Gid::from_raw(gid), groups },
        })
    }

    fn group_id(&self, group: &str) -> io::Result<u32> {
        id(group)
            .or_else(|| self.groups().find(|(name, ..)| *name == group).map(|(_, gid, _)| gid))
            .or((group == "root").then_some(0))
            .ok_or_else(|| invalid(format!("the guest has no group {group:?}")))
    }

    /// Each group's name, id and list of members.
    fn groups(&self) -> impl Iterator<Item = (&str, u32, &str)> {
        self.group
            .lines()
            .filter_map(fields)
            .filter_map(|[name, _, gid, members]| Some((name, id(gid)?, members)))
    }
}

struct Account<'a> {
    name: &'a str,
    uid: u32,
    gid: u32,
    home: &'a str,
    shell: &'a str,
}

impl<'a> Account<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let [name, _, uid, gid, _, home, shell] = fields(line)?;
        Some(Self { name, uid: id(uid)?, gid: id(gid)?, home, shell })
    }
}

/// The first fields of a line that names something. Missing ones are empty.
fn fields<const N: usize>(line: &str) -> Option<[&str; N]> {
    let mut fields = line.split(':');
    (!line.starts_with(['#', ':'])).then(|| std::array::from_fn(|_| fields.next().unwrap_or("")))
}

/// To the kernel the largest id means "no change", which would leave a command running as root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "#old:x:7:7::/:\nbroken\nada:x:1000:100:Ada:/home/ada:/bin/bash\nterse:x:5:6\n";
    const GROUP: &str = "users:x:100:ada\nsudo:x:27:bob,ada\nother:x:28:adam\nstaff:x:50:\n";

    fn resolve(passwd: &str, wanted: &str) -> Result<String, String> {
        let tables = Tables { passwd: passwd.into(), group: GROUP.into() };
        let User { name, home, shell, credentials } =
            tables.resolve(wanted).map_err(|error| error.to_string())?;
        let groups: Vec<_> = credentials.groups.iter().map(|gid| gid.as_raw()).collect();
        Ok(format!(
            "{name} {}:{} {groups:?} {home} {shell}",
            credentials.uid.as_raw(),
            credentials.gid.as_raw()
        ))
    }

    #[test]
    fn users_are_found_by_name_or_id_with_their_groups() {
        for wanted in ["ada", "1000"] {
            assert_eq!(resolve(PASSWD, wanted).unwrap(), "ada 1000:100 [100, 27] /home/ada /bin/bash");
        }
        assert_eq!(resolve(PASSWD, "terse").unwrap(), "terse 5:6 [6] / /bin/sh");
    }

    #[test]
    fn a_named_group_replaces_all_others() {
        for wanted in ["ada:staff", "1000:50"] {
            assert_eq!(resolve(PASSWD, wanted).unwrap(), "ada 1000:50 [50] /home/ada /bin/bash");
        }
    }

    #[test]
    fn root_and_bare_ids_need_no_account() {
        assert_eq!(resolve("", "root:root").unwrap(), "root 0:0 [0] /root /bin/sh");
        assert_eq!(resolve(PASSWD, "7").unwrap(), "7 7:0 [0] / /bin/sh");
    }

    #[test]
    fn unknown_names_and_the_reserved_id_are_refused() {
        for user in ["bob", "broken", "", "4294967295", "-1"] {
            assert_eq!(resolve(PASSWD, user).unwrap_err(), format!("the guest has no user {user:?}"));
        }
        assert_eq!(resolve(PASSWD, "ada:wheel").unwrap_err(), "the guest has no group \"wheel\"");
    }
}
