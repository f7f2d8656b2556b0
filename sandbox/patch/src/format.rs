//! Writes each file's section of a patch: git's headers, and the choice between text and binary.

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::blob::{Blob, Extent, Mode};
use crate::spool::Spool;
use crate::text::Differ;
use crate::{Error, binary, text};

/// How many lines a section adds and removes, unless it is binary.
type Lines = Option<(u64, u64)>;

pub struct Patch<'a, W: Write> {
    output: BufWriter<W>,
    spool: &'a Spool,
    differ: Differ,
}

impl<'a, W: Write> Patch<'a, W> {
    pub fn new(output: W, spool: &'a Spool) -> Self {
        Self { output: BufWriter::new(output), spool, differ: Differ::new() }
    }

    /// Adds what turns `old` into `new`.
    pub fn add(&mut self, path: &Path, [old, new]: [Option<Blob>; 2]) -> Result<Lines, Error> {
        if old.zip(new).is_none_or(|(old, new)| (old.mode == Mode::Link) == (new.mode == Mode::Link)) {
            return self.section(path, old, new);
        }
        // To git, a change between file and link is a deletion and then a creation.
        let deletion = self.section(path, old, None)?;
        let creation = self.section(path, None, new)?;
        Ok(creation.zip(deletion).map(|((added, _), (_, removed))| (added, removed)))
    }

    pub fn finish(mut self) -> Result<(), Error> {
        self.output.flush().map_err(Error::Output)
    }

    fn section(&mut self, path: &Path, old: Option<Blob>, new: Option<Blob>) -> Result<Lines, Error> {
        self.header(path, old, new).map_err(Error::Output)?;
        if old.map(|old| old.id) == new.map(|new| new.id) {
            return Ok(Some((0, 0)));
        }
        let text = |side: Option<Blob>| side.map(|blob| self.read_text(&blob)).transpose();
        match (text(old)?, text(new)?) {
            (Some(None), _) | (_, Some(None)) => {
                let content = new.and_then(|new| self.spool.content(&new));
                let chunks = content.into_iter().flat_map(Extent::chunks);
                binary::write(new.map_or(0, |new| new.size), chunks, &mut self.output).map(|()| None)
            }
            (old, new) => self
                .text(path, old.flatten().as_deref(), new.flatten().as_deref())
                .map(Some)
                .map_err(Error::Output),
        }
    }

    fn read_text(&self, blob: &Blob) -> Result<Option<Vec<u8>>, Error> {
        let content = self.spool.content(blob).filter(|_| blob.size <= text::MAX_BYTES);
        Ok(content.map(Extent::read).transpose().map_err(Error::Spool)?.filter(|bytes| !bytes.contains(&0)))
    }

    fn header(&mut self, path: &Path, old: Option<Blob>, new: Option<Blob>) -> io::Result<()> {
        let output = &mut self.output;
        writeln!(output, "diff --git {} {}", quote("a/", path), quote("b/", path))?;
        let mut same_mode = String::new();
        match (old.map(|old| old.mode.octal()), new.map(|new| new.mode.octal())) {
            (Some(old), Some(new)) if old == new => same_mode = format!(" {old}"),
            (Some(old), Some(new)) => writeln!(output, "old mode {old}\nnew mode {new}")?,
            (Some(old), None) => writeln!(output, "deleted file mode {old}")?,
            (None, Some(new)) => writeln!(output, "new file mode {new}")?,
            (None, None) => {}
        }
        // The default digest is all zeros, which is git's id for no file.
        let [old, new] = [old, new].map(|side| side.map(|blob| blob.id).unwrap_or_default());
        if old != new {
            writeln!(output, "index {old}..{new}{same_mode}")?;
        }
        Ok(())
    }

    fn text(&mut self, path: &Path, old: Option<&[u8]>, new: Option<&[u8]>) -> io::Result<(u64, u64)> {
        let name = |side: Option<_>, prefix| side.map_or("/dev/null".to_owned(), |_| quote(prefix, path));
        let before = old.unwrap_or_default();
        let after = new.unwrap_or_default();
        if before.is_empty() && after.is_empty() {
            return Ok((0, 0));
        }
        writeln!(self.output, "--- {}\n+++ {}", name(old, "a/"), name(new, "b/"))?;
        self.differ.write_hunks(before, after, &mut self.output)
    }
}

/// Quotes a name as git does, and also for a space, which would leave git to guess where the name ends.
fn quote(prefix: &str, path: &Path) -> String {
    let mut name = prefix.to_owned();
    for &byte in path.as_os_str().as_bytes() {
        match byte {
            b'"' | b'\\' => name.extend(['\\', byte.into()]),
            b' '..=b'~' => name.push(byte.into()),
            _ => name.push_str(&format!("\\{byte:03o}")),
        }
    }
    if name.contains([' ', '\\']) { format!("\"{name}\"") } else { name }
}
