//! Whether Linux can take a variable, a command line or a path. The limits are those of `execve(2)`.

use std::collections::BTreeMap;

use thawbox_guest_protocol::agent::{Exec, Location, Op};
use thawbox_guest_protocol::files::Action;

use crate::Error;

/// The longest argument, or `NAME=VALUE`: `MAX_ARG_STRLEN`, less the NUL at its end.
pub const MAX_STRING: usize = (128 << 10) - 1;
/// All arguments and variables together: a quarter of the guest's stack limit of 8 MiB.
const MAX_TOTAL: usize = 2 << 20;
/// A sandbox's own variables together. They have to leave room for its commands.
const MAX_SHARED: usize = MAX_TOTAL - (512 << 10);
/// Each string also counts with its NUL, and with a pointer.
const STRING_OVERHEAD: usize = 9;
/// `PATH_MAX`, less the NUL.
const MAX_PATH: usize = 4095;
/// A name and a group of `LOGIN_NAME_MAX` each.
const MAX_USER: usize = 512;
/// How much of a value a message quotes.
const MAX_QUOTED: usize = 64;

/// Fails if no command could be started with this variable. The message never has its value.
pub fn check_variable(name: &[u8], value: &[u8]) -> Result<(), Error> {
    let length = name.len() + 1 + value.len();
    let problem = if name.is_empty() || name.contains(&b'=') {
        "it needs a name without `=`".into()
    } else if name.contains(&0) || value.contains(&0) {
        "it can hold no NUL".into()
    } else if length > MAX_STRING {
        format!("with its name it has {length} bytes, and Linux takes at most {MAX_STRING}; use a file")
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("the variable {} cannot be set: {problem}", quoted(name))))
}

/// Checks the variables that all of a sandbox's commands get.
pub(crate) fn check_shared_variables(env: &BTreeMap<String, String>) -> Result<(), Error> {
    let variables = env.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect();
    check_total("the variables in `env`", &variables, 0, MAX_SHARED)
}

/// Checks what a client has put in a request to the agent.
pub fn check_op(op: &Op) -> Result<(), Error> {
    match op {
        Op::Exec(exec) => check_exec(exec),
        Op::Upload(location) | Op::Download(location) => check_location(location),
        Op::File(request) => {
            if let Action::Rename(to) = &request.action {
                check_path("the path", to)?;
            }
            check_location(&request.location)
        }
        _ => Ok(()),
    }
}

/// Fails if Linux could not start this command.
pub fn check_exec(Exec { argv, env, dir, user, .. }: &Exec) -> Result<(), Error> {
    if let Some(program) = argv.first() {
        check_path("the program", program)?;
    }
    for (index, argument) in argv.iter().enumerate() {
        // An argument may be a secret, so it is named by its place.
        check_string(argument, MAX_STRING, || format!("argument {index} of {}", quoted(&argv[0])))?;
    }
    if let Some(folder) = dir {
        check_path("the working folder", folder)?;
    }
    check_user(user.as_deref())?;
    // Of two with the same name, the later replaces the earlier.
    let variables = env.iter().map(|(name, value)| (name.as_slice(), value.as_slice())).collect();
    let argument_bytes = argv.iter().map(|argument| argument.len() + STRING_OVERHEAD).sum();
    check_total("the command's arguments and variables", &variables, argument_bytes, MAX_TOTAL)
}

fn check_total(
    what: &str,
    variables: &BTreeMap<&[u8], &[u8]>,
    mut total: usize,
    limit: usize,
) -> Result<(), Error> {
    for (name, value) in variables {
        check_variable(name, value)?;
        total += name.len() + 1 + value.len() + STRING_OVERHEAD;
    }
    if total > limit {
        return Err(Error::Invalid(format!("{what} take {total} bytes together, and at most {limit} fit")));
    }
    Ok(())
}

fn check_location(Location { path, user }: &Location) -> Result<(), Error> {
    check_path("the path", path).and(check_user(user.as_deref()))
}

pub(crate) fn check_path(what: &str, path: &[u8]) -> Result<(), Error> {
    check_string(path, MAX_PATH, || format!("{what} {}", quoted(path)))
}

fn check_user(user: Option<&str>) -> Result<(), Error> {
    let user = user.unwrap_or_default().as_bytes();
    check_string(user, MAX_USER, || format!("the user {}", quoted(user)))
}

fn check_string(string: &[u8], limit: usize, name: impl FnOnce() -> String) -> Result<(), Error> {
    let problem = if string.contains(&0) {
        "can hold no NUL".into()
    } else if string.len() > limit {
        format!("has {} bytes, and Linux takes at most {limit}", string.len())
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("{} {problem}", name())))
}

fn quoted(text: &[u8]) -> String {
    let ellipsis = if text.len() > MAX_QUOTED { "..." } else { "" };
    format!("{:?}{ellipsis}", String::from_utf8_lossy(&text[..text.len().min(MAX_QUOTED)]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Command, Config};

    #[test]
    fn a_command_that_linux_cannot_take_is_refused_with_the_name_of_the_value() {
        let longest = "x".repeat(MAX_STRING);
        let ls = || Command::new(["ls"]);
        check_exec(Command::new(["ls", &longest]).env("A", &longest[2..]).as_ref()).unwrap();
        check_exec((0..20).fold(ls(), |command, _| command.env("A", &longest[2..])).as_ref()).unwrap();
        for (command, cause) in [
            (ls().env("BIG", &longest[3..]), "\"BIG\" cannot be set: with its name it has 131072 bytes"),
            (ls().env("A=B", ""), "\"A=B\" cannot be set"),
            (ls().env("", ""), "\"\" cannot be set"),
            (ls().env("A", "\0"), "\"A\" cannot be set: it can hold no NUL"),
            (Command::new(["ls", "-l", &format!("{longest}x")]), "argument 2 of \"ls\" has 131072 bytes"),
            (Command::new(["l\0s"]), "the program \"l\\0s\" can hold no NUL"),
            (Command::new(["ls"].into_iter().chain([&*longest; 16])), "variables take 2097291 bytes"),
            (Command::new(vec![""; 240_000]), "arguments and variables take"),
            (ls().dir("a\0"), "the working folder \"a\\0\""),
            (ls().dir(&longest), "xxx\"... has 131071 bytes, and Linux takes at most 4095"),
            (ls().user("root\0"), "the user \"root\\0\""),
        ] {
            let message = check_exec(command.as_ref()).unwrap_err().to_string();
            assert!(message.contains(cause) && message.len() < 200, "{message}");
        }
    }

    #[test]
    fn a_sandboxs_variables_must_leave_room_for_a_command() {
        let with = |count: usize, length: usize| {
            let env = (0..count).map(|number| (format!("V{number}"), "x".repeat(length))).collect();
            Config { env, ..Config::default() }.checked().map_err(|error| error.to_string())
        };
        with(15, 100_000).unwrap();
        assert!(with(16, 100_000).unwrap_err().contains("`env`"));
        assert!(with(1, 200_000).unwrap_err().contains("\"V0\""));
    }
}
