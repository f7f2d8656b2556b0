//! Turns a request into the strings that `chdir` and `execve` take.

use std::ffi::CString;
use std::io;

use rustix::fs::{self, Access};
use thawbox_guest_protocol::agent::{Exec, SPARE_DESCENDANTS};

use crate::accounts::User;
use crate::failure::invalid;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Programs that a sandbox's first command often is.
const COMMON_PROGRAMS: [&str; 10] =
    ["bash", "cat", "echo", "env", "git", "ls", "node", "python", "sleep", "true"];

/// See the fields of the same names in [`crate::sys::spawn::SpawnPlan`].
#[derive(Debug)]
pub struct Invocation {
    pub programs: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub folders: Vec<CString>,
}

impl Invocation {
    pub fn new(exec: &Exec, user: &User) -> io::Result<Self> {
        let program = exec.argv.first().ok_or_else(|| invalid("the command is empty"))?;
        let home = user.home.as_bytes();
        let default_path = default_path(user);
        let variables = variables(exec, user, &default_path)?;
        let path = variables.iter().find(|(name, _)| *name == b"PATH").map_or(&[][..], |(_, value)| value);
        let folders = match &exec.dir {
            Some(folder) => vec![user.locate(folder)],
            None => vec![home.to_vec(), b"/".to_vec()],
        };
        Ok(Self {
            argv: c_strings(exec.argv.iter().map(|argument| argument.to_vec()), "an argument")?,
            env: c_strings(
                variables.iter().map(|(name, value)| [name, &b"="[..], value].concat()),
                "a variable",
            )?,
            folders: c_strings(folders, "the working folder")?,
            programs: c_strings(candidates(program, path), "the program")?,
        })
    }
}

/// Searches for the common programs, so that the kernel remembers where each is and is not. Each name that it has
/// not seen costs a lookup in every layer of the root, and a restored guest a copy of each page that this writes.
pub fn cache_common_searches(user: &User) {
    let path = default_path(user);
    for program in COMMON_PROGRAMS {
        let _ = candidates(program.as_bytes(), path.as_bytes())
            .into_iter()
            .find(|candidate| fs::access(&candidate[..], Access::EXEC_OK).is_ok());
    }
}

fn default_path(user: &User) -> String {
    [user.home.trim_end_matches('/'), "/.local/bin:", SYSTEM_PATH].concat()
}

fn variables<'a>(exec: &'a Exec, user: &'a User, path: &'a str) -> io::Result<Vec<(&'a [u8], &'a [u8])>> {
    let defaults = [
        ("PATH", path),
        ("HOME", &user.home),
        ("USER", &user.name),
        ("LOGNAME", &user.name),
        ("SHELL", &user.shell),
        ("LANG", "C.UTF-8"),
    ];
    let defaults = defaults.into_iter().chain(exec.terminal.map(|_| ("TERM", "xterm-256color")));
    let mut variables: Vec<_> = defaults.map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect();
    for (name, value) in &exec.env {
        if name.is_empty() || name.contains(&b'=') {
            return Err(invalid(format!("{:?} cannot name a variable", String::from_utf8_lossy(name))));
        }
        if name == SPARE_DESCENDANTS.as_bytes() {
            continue;
        }
        variables.retain(|(earlier, _)| *earlier != name.as_slice());
        variables.push((name, value));
    }
    Ok(variables)
}

/// Where a shell would look for `program`.
fn candidates(program: &[u8], path: &[u8]) -> Vec<Vec<u8>> {
    if program.is_empty() || program.contains(&b'/') {
        return vec![program.to_vec()];
    }
    let folders =
        path.split(|byte| *byte == b':').map(|folder| if folder.is_empty() { b"." } else { folder });
    folders.map(|folder| [folder, b"/", program].concat()).collect()
}

fn c_strings(texts: impl IntoIterator<Item = Vec<u8>>, what: &str) -> io::Result<Vec<CString>> {
    let convert = |text| CString::new(text).map_err(|_| invalid(format!("{what} contains a NUL byte")));
    texts.into_iter().map(convert).collect()
}

#[cfg(test)]
mod tests {
    use rustix::process::{Gid, Uid};
    use thawbox_guest_protocol::agent::{Bytes, TerminalSize};

    use super::*;
    use crate::accounts::Credentials;

    fn exec(program: &str, env: &[(&str, &str)], dir: Option<&str>) -> Exec {
        let env = env.iter().map(|(name, value)| (Bytes::from(*name), Bytes::from(*value))).collect();
        Exec { argv: vec![Bytes::from(program)], env, dir: dir.map(Bytes::from), ..Exec::default() }
    }

    fn invoke(exec: Exec) -> io::Result<Invocation> {
        let credentials = Credentials { uid: Uid::ROOT, gid: Gid::ROOT, groups: Vec::new() };
        let user =
            User { name: "ada".into(), home: "/home/ada".into(), shell: "/bin/bash".into(), credentials };
        Invocation::new(&exec, &user)
    }

    fn texts(strings: &[CString]) -> Vec<&str> {
        strings.iter().map(|string| string.to_str().unwrap()).collect()
    }

    #[test]
    fn later_variables_replace_earlier_ones_and_the_defaults() {
        let mut request = exec("ls", &[("A", "1"), ("PATH", "/opt::/bin"), ("A", "2=3")], None);
        request.terminal = Some(TerminalSize { rows: 1, columns: 1 });
        let invocation = invoke(request).unwrap();
        let expected = "HOME=/home/ada USER=ada LOGNAME=ada SHELL=/bin/bash LANG=C.UTF-8 TERM=xterm-256color \
                        PATH=/opt::/bin A=2=3";
        assert_eq!(texts(&invocation.env).join(" "), expected);
        assert_eq!(texts(&invocation.programs), ["/opt/ls", "./ls", "/bin/ls"]);
    }

    #[test]
    fn only_a_bare_name_is_searched_for() {
        assert_eq!(
            texts(&invoke(exec("pytest", &[], None)).unwrap().programs)[0],
            "/home/ada/.local/bin/pytest"
        );
        assert_eq!(texts(&invoke(exec("bin/tool", &[], None)).unwrap().programs), ["bin/tool"]);
    }

    #[test]
    fn folders_start_from_home_and_only_the_default_has_a_fallback() {
        let folders = |dir| texts(&invoke(exec("ls", &[], dir)).unwrap().folders).join(" ");
        assert_eq!([None, Some("src"), Some("/srv")].map(folders), ["/home/ada /", "/home/ada/src", "/srv"]);
    }

    #[test]
    fn what_the_kernel_would_misread_is_refused() {
        for (request, message) in [
            (Exec::default(), "the command is empty"),
            (exec("l\0s", &[], None), "an argument contains a NUL byte"),
            (exec("ls", &[("A", "\0")], None), "a variable contains a NUL byte"),
            (exec("ls", &[("A=B", "")], None), "\"A=B\" cannot name a variable"),
            (exec("ls", &[], Some("\0")), "the working folder contains a NUL byte"),
        ] {
            assert_eq!(invoke(request).unwrap_err().to_string(), message);
        }
    }
}
