//! E2B's clients run each command in a login shell, and Debian's `/etc/profile` replaces `PATH`.

use thawbox_guest_protocol::agent::{Bytes, Exec};

const SAVED: &str = "THAWBOX_PATH";
/// It is one line, so that a script's lines keep their numbers.
const RESTORE: &str =
    r#"case :$PATH: in *":$THAWBOX_PATH:"*) ;; *) PATH=$THAWBOX_PATH:$PATH ;; esac; unset THAWBOX_PATH; "#;

/// If `exec` is such a shell and has been given a `PATH`, it puts that in front of the one from the profile.
pub fn keep_path(exec: &mut Exec) {
    let Some((_, path)) = exec.env.iter().rfind(|(name, _)| name == b"PATH").cloned() else { return };
    match Vec::from_iter(exec.argv.iter().map(|argument| &argument[..]))[..] {
        [b"/bin/bash", b"-l", b"-c", script] => exec.argv[3] = [RESTORE.as_bytes(), script].concat().into(),
        [b"/bin/bash", b"-i", b"-l"] => {
            let once = format!(r#"[ -z "${{{SAVED}-}}" ] || {{ {RESTORE}}}"#);
            exec.env.insert(0, (Bytes::from("PROMPT_COMMAND"), once.into_bytes().into()));
        }
        _ => return,
    }
    exec.env.push((Bytes::from(SAVED), path));
}
