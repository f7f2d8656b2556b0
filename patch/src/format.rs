//! Writes each file's section of a patch: git's headers, and the choice between text and binary.

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sha1_smol::Digest;

use crate::blob::{Blob, Extent, Mode};
use crate::changes::Put;
use crate::text::Differ;
use crate::{Error, binary, text};

/// A file's mode and id on one side of the patch, if it exists there.
type Side = Option<(Mode, Digest)>;

pub struct Patch<W: Write> {
    output: BufWriter<W>,
    differ: Differ,
}

impl<W: Write> Patch<W> {
    pub fn new(output: W) -> Self {
        Self { output: BufWriter::new(output), differ: Differ::new() }
    }

    pub fn delete(&mut self, path: &Path, old: &Blob) -> Result<(), Error> {
        self.header(path, Some((old.mode, old.id)), None).map_err(Error::Output)?;
        match as_text(old.content.as_deref()) {
            Some(old) => self.text(path, Some(old), None).map_err(Error::Output),
            None => binary::write(0, std::iter::empty(), &mut self.output),
        }
    }

    pub fn put(&mut self, path: &Path, old: Option<&Blob>, new: &Put, content: Extent) -> Result<(), Error> {
        self.header(path, old.map(|old| (old.mode, old.id)), Some((new.mode, new.id)))
            .map_err(Error::Output)?;
        if old.is_some_and(|old| old.id == new.id) {
            return Ok(());
        }
        let bytes =
            (new.size <= text::MAX_BYTES).then(|| content.read()).transpose().map_err(Error::Spool)?;
        match (old.map(|old| as_text(old.content.as_deref())), as_text(bytes.as_deref())) {
            (Some(None), _) | (_, None) => binary::write(new.size, content.chunks(), &mut self.output),
            (old, new) => self.text(path, old.flatten(), new).map_err(Error::Output),
        }
    }

    pub fn finish(mut self) -> Result<(), Error> {
        self.output.flush().map_err(Error::Output)
    }

    fn header(&mut self, path: &Path, old: Side, new: Side) -> io::Result<()> {
        let output = &mut self.output;
        writeln!(output, "diff --git {} {}", quote("a/", path), quote("b/", path))?;
        let mut same_mode = String::new();
        match (old.map(|(mode, _)| mode.octal()), new.map(|(mode, _)| mode.octal())) {
            (Some(old), Some(new)) if old == new => same_mode = format!(" {old}"),
            (Some(old), Some(new)) => writeln!(output, "old mode {old}\nnew mode {new}")?,
            (Some(old), None) => writeln!(output, "deleted file mode {old}")?,
            (None, Some(new)) => writeln!(output, "new file mode {new}")?,
            (None, None) => {}
        }
        // The default digest is all zeros, which is git's id for no file.
        let [old, new] = [old, new].map(|side| side.map(|(_, id)| id).unwrap_or_default());
        if old != new {
            writeln!(output, "index {old}..{new}{same_mode}")?;
        }
        Ok(())
    }

    fn text(&mut self, path: &Path, old: Option<&[u8]>, new: Option<&[u8]>) -> io::Result<()> {
        let name = |side: Option<_>, prefix| side.map_or("/dev/null".to_owned(), |_| quote(prefix, path));
        let (before, after) = (old.unwrap_or_default(), new.unwrap_or_default());
        if before.is_empty() && after.is_empty() {
            return Ok(());
        }
        writeln!(self.output, "--- {}\n+++ {}", name(old, "a/"), name(new, "b/"))?;
        self.differ.write_hunks(before, after, &mut self.output)
    }
}

fn as_text(content: Option<&[u8]>) -> Option<&[u8]> {
    content.filter(|bytes| !bytes.contains(&0))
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
