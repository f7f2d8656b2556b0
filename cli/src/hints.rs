//! What to do about an error whose own message does not say.

use std::io;

use thawbox_sandbox::Error;

pub fn hint(error: &anyhow::Error) -> Option<String> {
    let is_full = |cause: &io::Error| matches!(cause.kind(), io::ErrorKind::StorageFull);
    let own = error.downcast_ref::<Error>();
    if error.chain().filter_map(|cause| cause.downcast_ref()).any(is_full) {
        return Some("`thawbox df` shows what takes the room, and `thawbox prune` frees some".into());
    }
    Some(match own? {
        Error::NotFound("sandbox", _) => {
            "`thawbox ls` lists those that exist, and `thawbox audit` how the others ended".into()
        }
        Error::NotFound("snapshot", name) if !name.contains("://") => {
            "`thawbox snapshot ls` lists them".into()
        }
        Error::NotFound("image", _) => "`thawbox image ls` lists them".into(),
        Error::NotFound("audit log of a sandbox", _) => "`thawbox audit` lists them".into(),
        Error::NameTaken("sandbox", name) => format!("choose another name, or run `thawbox rm {name}`"),
        Error::NotPaused(id) => format!("`thawbox exec -it {id}` uses it as it is"),
        Error::Starting(_) => "try again in a moment".into(),
        Error::Stopped(id, _) => format!("`thawbox audit --tail 20 {id}` shows what it did last"),
        Error::NoKvm(_) => "`thawbox doctor` says how to get it, and `--accel emulated` does without".into(),
        Error::ProgramNotFound(_) => {
            "install it in the sandbox, or run a whole command line as `sh -c '...'`".into()
        }
        Error::NotExecutable(_) => "make it executable with `chmod +x`, or name its interpreter first".into(),
        Error::NoSuchCommand(_) => "`thawbox ps` lists a sandbox's commands".into(),
        Error::Unaudited(_) => {
            "free some room on the disk, or carry on in a fork, which has a new log".into()
        }
        Error::Listen(..) => "choose another port of the host, or 0 for any that is free".into(),
        Error::Supervisor(_) => "look in `logs/` in thawbox's home folder, or run `thawbox doctor`".into(),
        _ => return None,
    })
}
