//! Keeps a harness to its scratch folder, even if the code under test has a bug.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, panic, thread};

use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    path_beneath_rules,
};
use thawbox_store::create_private;

use crate::Scratch;

/// Landlock may be missing, and does not guard modes or times. So scratch folders lie deeper than the number of
/// `..` that any harness sends for one input.
const DEPTH: usize = 80;

/// The empty folders in it stay, and are shared by all of a user's runs.
static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    // In memory, a sync costs nothing.
    let base = Path::new("/dev/shm").canonicalize().or_else(|_| env::temp_dir().canonicalize()).unwrap();
    let root = base.join(format!("thawbox-fuzz-{}", rustix::process::geteuid().as_raw()));
    assert!(!root.is_symlink(), "{root:?} must be a folder");
    create_private(&root).and_then(|()| create_private(&nest(&root))).unwrap();
    root
});

/// The folder under which a [`confined`] harness can write.
pub fn scratch_root() -> &'static Path {
    &ROOT
}

/// Runs `body` with a new scratch folder that has `paths`. Where the kernel has Landlock, its thread can
/// neither write outside [`scratch_root`] nor use TCP.
pub fn confined(paths: &[&str], body: impl FnOnce(Scratch) + Send) {
    let base = nest(&ROOT);
    let run = || {
        restrict_thread().unwrap();
        body(Scratch::within(&base, paths));
    };
    thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| panic::resume_unwind(panic));
}

fn nest(root: &Path) -> PathBuf {
    root.join(["d"; DEPTH].join("/"))
}

fn restrict_thread() -> Result<(), RulesetError> {
    let writing = AccessFs::from_write(ABI::V4);
    let rules = Ruleset::default().handle_access(writing)?.handle_access(AccessNet::from_all(ABI::V4))?;
    // libFuzzer saves an input from the thread that has failed on it.
    let artifacts = env::args().find_map(|argument| Some(argument.strip_prefix("-artifact_prefix=")?.into()));
    let allowed =
        path_beneath_rules([ROOT.clone(), "/dev/null".into()].into_iter().chain(artifacts), writing);
    rules.create()?.add_rules(allowed)?.restrict_self().map(drop)
}
