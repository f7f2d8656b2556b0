//! Fills in what a client leaves to the image: the command, its variables, its folder and its user.

use thawbox_api::{Error, SHELL};
use thawbox_guest_protocol::agent::{Bytes, Exec, Location, Op};
use thawbox_guest_protocol::files::{Action, Request};
use thawbox_rootfs::ImageConfig;

pub fn apply(image: &ImageConfig, op: Op) -> Result<Op, Error> {
    let locate = |Location { path, user }| Location {
        path: from_workdir(image, path),
        user: user.or(image.user.clone()),
    };
    Ok(match op {
        Op::Exec(exec) => Op::Exec(complete(image, exec)?),
        Op::Upload(location) => Op::Upload(locate(location)),
        Op::Download(location) => Op::Download(locate(location)),
        Op::File(request) => Op::File(locate_file(image, request)),
        other => other,
    })
}

/// Puts the image's ENTRYPOINT before the arguments in `exec`. As in Docker, no arguments stand for its CMD.
pub fn with_entrypoint(image: &ImageConfig, mut exec: Exec) -> Result<Exec, Error> {
    if image.entrypoint.is_empty() {
        return Err(Error::Invalid("the image has no ENTRYPOINT to take the arguments".into()));
    }
    if !exec.argv.is_empty() {
        exec.argv.splice(..0, image.entrypoint.iter().map(|argument| Bytes::from(argument.as_str())));
    }
    Ok(exec)
}

fn complete(image: &ImageConfig, mut exec: Exec) -> Result<Exec, Error> {
    if exec.argv.is_empty() {
        exec.argv = image
            .entrypoint
            .iter()
            .chain(&image.cmd)
            .map(|argument| Bytes::from(argument.as_str()))
            .collect();
    }
    if exec.argv.is_empty() && exec.terminal.is_some() {
        exec.argv = SHELL.map(Bytes::from).into();
    }
    if exec.argv.is_empty() {
        return Err(Error::Invalid("no command was given, and the image has no ENTRYPOINT or CMD".into()));
    }
    let variables =
        image.env.iter().filter_map(|setting| setting.split_once('=')).filter(|(name, _)| !name.is_empty());
    exec.env.splice(..0, variables.map(|(name, value)| (Bytes::from(name), Bytes::from(value))));
    let dir =
        exec.dir.map(|folder| from_workdir(image, folder)).or(image.workdir.as_deref().map(Bytes::from));
    Ok(Exec { dir, user: exec.user.or(image.user.clone()), ..exec })
}

fn locate_file(image: &ImageConfig, Request { location, privileged, action }: Request) -> Request {
    let locate = |path: Bytes| match path[..] {
        // Only the agent knows the user's home.
        [b'~'] | [b'~', b'/', ..] => path,
        _ => from_workdir(image, path),
    };
    let location = Location { path: locate(location.path), user: location.user.or(image.user.clone()) };
    let action = match action {
        Action::Rename(to) => Action::Rename(locate(to)),
        other => other,
    };
    Request { location, privileged, action }
}

fn from_workdir(image: &ImageConfig, path: Bytes) -> Bytes {
    match image.workdir.as_ref().filter(|_| !path.starts_with(b"/")) {
        Some(workdir) => [workdir.as_bytes(), &path].join(&b'/').into(),
        None => path,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_client_gives_wins_over_the_image() {
        let env = vec!["A=1=2".into()];
        let entrypoint = vec!["serve".into()];
        let cmd = vec!["--fast".into()];
        let image = ImageConfig {
            env,
            workdir: Some("/app".into()),
            user: Some("web".into()),
            entrypoint,
            cmd,
            start: None,
        };
        let bare = complete(&image, Exec::default()).unwrap();
        assert_eq!(
            (bare.argv, bare.dir),
            (vec![Bytes::from("serve"), Bytes::from("--fast")], Some(Bytes::from("/app")))
        );

        let own = (Bytes::from("A"), Bytes::from("3"));
        let argv = vec![Bytes::from("ls")];
        let dir = Some(Bytes::from("src"));
        let user = Some("root".to_owned());
        let given = Exec { argv, env: vec![own.clone()], dir, user, ..Exec::default() };
        let env = vec![(Bytes::from("A"), Bytes::from("1=2")), own];
        assert_eq!(
            complete(&image, given.clone()).unwrap(),
            Exec { env, dir: Some(Bytes::from("/app/src")), ..given }
        );
    }

    #[test]
    fn files_start_from_the_working_folder_unless_they_name_the_home() {
        let image = ImageConfig { workdir: Some("/app".into()), ..ImageConfig::default() };
        let rename = |from: &str, to: &str| Request {
            location: Location { path: Bytes::from(from), user: None },
            privileged: false,
            action: Action::Rename(Bytes::from(to)),
        };
        assert_eq!(locate_file(&image, rename("~/a", "~b")), rename("~/a", "/app/~b"));
        assert_eq!(locate_file(&image, rename("", "~")), rename("/app/", "~"));
    }
}
