//! Keeps a git repository consistent while both the host and the guest use it.
//!
//! Its index, `HEAD` and refs only make sense together. With the guest's index and the host's newer branch, the
//! guest's next commit would undo the host's. So they all follow the host until the guest changes one, and from then
//! on they are all the guest's. An index that `git status` has only refreshed is no change.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::RenameFlags;

use super::layers::{Intent, Layers};
use super::tree::{Tree, parent, stamp};
use crate::fuse::Result;

/// An index entry starts with a file's times, device and inode, then its mode, then its owner and size.
const STAT_BYTES: usize = 40;
const MODE: Range<usize> = 24..28;
/// The length of an object id, of SHA-1 or SHA-256. An index does not say which it has.
const ID_BYTES: [usize; 2] = [20, 32];
const EXTENDED_FLAG: u8 = 0x40;
const MAX_HEAD_BYTES: u64 = 4096;

/// Renames a file. That is how git changes its state: it writes `NAME.lock`, and renames that to `NAME`.
pub fn rename(layers: &mut Layers, from: &Path, to: &Path, flags: RenameFlags) -> Result<()> {
    let is_lock = from.as_os_str().as_bytes().strip_suffix(b".lock") == Some(to.as_os_str().as_bytes());
    let Some(folder) = is_lock.then(|| git_folder(&layers.lower, to)).flatten() else {
        return layers.rename(from, to, flags);
    };
    let follows_host = layers.upper.stat(&folder.join("HEAD"))?.is_none();
    if follows_host
        && to == folder.join("index")
        && let Some(lower) = layers.lower.stat(to)?
        && have_same_entries(&layers.lower.open_to_read(to)?, &layers.upper.open_to_read(from)?)
    {
        layers.rename(from, to, flags)?;
        layers.disposable.insert(to.into(), stamp(&lower));
        return Ok(());
    }
    if follows_host {
        take_over(layers, folder)?;
    }
    layers.rename(from, to, flags)
}

/// The host's git folder whose index, `HEAD` or ref is at `path`.
fn git_folder<'a>(lower: &Tree, path: &'a Path) -> Option<&'a Path> {
    let has = |folder: &Path, name| lower.stat(&folder.join(name)).is_ok_and(|stat| stat.is_some());
    path.ancestors().find_map(|state| {
        let is_state = matches!(state.file_name()?.as_bytes(), b"index" | b"HEAD" | b"packed-refs" | b"refs");
        let folder = parent(state);
        (is_state && has(folder, "HEAD") && (has(folder, "objects") || has(folder, "commondir")))
            .then_some(folder)
    })
}

/// Makes the state in a git folder the guest's own.
fn take_over(layers: &mut Layers, folder: &Path) -> Result<()> {
    // The refs of a linked worktree, COMMON/worktrees/NAME, are in COMMON.
    let common = if parent(folder).ends_with("worktrees") { parent(parent(folder)) } else { folder };
    let mut pending =
        vec![folder.join("HEAD"), folder.join("index"), common.join("packed-refs"), common.join("refs")];
    pending.extend(current_branch(&layers.lower, folder).map(|branch| common.join(branch)));
    while let Some(path) = pending.pop() {
        if layers.find(&path)?.is_some() {
            layers.copy_up(&path, Intent::Edit)?;
            pending.extend(layers.list(&path)?.iter().map(|(entry, _)| path.join(&entry.name)));
        } else if !layers.originals.hides(&path)? {
            // A branch that is only in packed-refs gets a file at the host's next commit.
            layers.originals.note(&path, None)?;
        }
    }
    Ok(())
}

fn current_branch(lower: &Tree, folder: &Path) -> Option<PathBuf> {
    let head =
        io::read_to_string(lower.open_to_read(&folder.join("HEAD")).ok()?.take(MAX_HEAD_BYTES)).ok()?;
    let branch = head.strip_prefix("ref: ")?.trim_end();
    (branch.starts_with("refs/") && !branch.contains("..")).then(|| branch.into())
}

/// Whether two indexes differ only in what they cache about the work tree. gitformat-index(5) has the format.
fn have_same_entries(first: &File, second: &File) -> bool {
    ID_BYTES.into_iter().any(|id_bytes| compare_entries(first, second, id_bytes).unwrap_or(false))
}

fn compare_entries(first: &File, second: &File, id_bytes: usize) -> io::Result<bool> {
    let mut first = BufReader::new(first);
    let mut second = BufReader::new(second);
    first.rewind().and_then(|()| second.rewind())?;
    let header: [u8; 12] = read_array(&mut first)?;
    let [b'D', b'I', b'R', b'C', 0, 0, 0, version, count @ ..] = header else { return Ok(false) };
    if header != read_array(&mut second)? {
        return Ok(false);
    }
    for _ in 0..u32::from_be_bytes(count) {
        if read_entry(&mut first, version, id_bytes)? != read_entry(&mut second, version, id_bytes)? {
            return Ok(false);
        }
    }
    // A split index has more entries in another file.
    Ok(read_array(&mut first)? != *b"link" && read_array(&mut second)? != *b"link")
}

/// An entry's mode, object id, flags and path.
fn read_entry(index: &mut impl BufRead, version: u8, id_bytes: usize) -> io::Result<Vec<u8>> {
    let stat: [u8; STAT_BYTES] = read_array(index)?;
    let mut rest = vec![0; id_bytes + size_of::<u16>()];
    index.read_exact(&mut rest)?;
    if rest[id_bytes] & EXTENDED_FLAG != 0 {
        rest.extend(read_array::<2>(index)?);
    }
    // In version 4, a path starts with a number of any length: how much of the previous path to drop.
    let mut has_more = version == 4;
    while has_more {
        let [byte] = read_array(index)?;
        rest.push(byte);
        has_more = byte & 0x80 != 0;
    }
    index.by_ref().take(libc::PATH_MAX as u64).read_until(0, &mut rest)?;
    let length = STAT_BYTES + rest.len();
    if version < 4 {
        index.read_exact(&mut [0; 8][..length.next_multiple_of(8) - length])?;
    }
    Ok([&stat[MODE], &rest].concat())
}

fn read_array<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_refreshed_index_has_the_same_entries_in_every_format() {
        for (hash, version) in [("sha1", 2), ("sha1", 4), ("sha256", 2), ("sha256", 4)] {
            let folder = tempfile::tempdir().unwrap();
            // git replaces its index, so each open file keeps one version.
            let index_after = |script: &str| {
                let mut shell = Command::new("sh");
                assert!(shell.args(["-ec", script]).current_dir(&folder).status().unwrap().success());
                File::open(folder.path().join(".git/index")).unwrap()
            };
            for name in ["a", "ab", "long-name", "z"] {
                fs::write(folder.path().join(name), name).unwrap();
            }
            let first = index_after(&format!(
                "git init -q --object-format={hash}; git add a long-name z; git add --intent-to-add ab
                git update-index --index-version {version}"
            ));
            let refreshed = index_after("touch -t 200001010000 a z; git status >/dev/null");
            assert_ne!(refreshed.metadata().unwrap().ino(), first.metadata().unwrap().ino());
            assert!(have_same_entries(&first, &refreshed), "{hash} {version}");
            assert!(!have_same_entries(&first, &index_after("echo y >z; git add z")), "{hash} {version}");
        }
    }
}
