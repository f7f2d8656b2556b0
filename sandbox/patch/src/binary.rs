//! Git's binary hunk: the whole new content, deflated, in lines of base 85.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;

use crate::Error;

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line starts with the number of bytes that it holds, counted from 1 in these letters.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// Writes `size` bytes from the spool. The optional reverse hunk is omitted: it would hold the whole old file.
pub fn write(
    size: u64,
    chunks: impl Iterator<Item = io::Result<Vec<u8>>>,
    output: &mut impl Write,
) -> Result<(), Error> {
    writeln!(output, "GIT binary patch\nliteral {size}").map_err(Error::Output)?;
    let mut deflater = ZlibEncoder::new(Vec::new(), Compression::fast());
    for chunk in chunks {
        deflater.write_all(&chunk.map_err(Error::Spool)?).map_err(Error::Output)?;
        let ready = deflater.get_mut();
        let whole_lines = ready.len() - ready.len() % LENGTHS.len();
        write_lines(ready.drain(..whole_lines).as_slice(), output).map_err(Error::Output)?;
    }
    let rest = deflater.finish().map_err(Error::Output)?;
    write_lines(&rest, output).and_then(|()| writeln!(output)).map_err(Error::Output)
}

fn write_lines(bytes: &[u8], output: &mut impl Write) -> io::Result<()> {
    for line in bytes.chunks(LENGTHS.len()) {
        output.write_all(&[LENGTHS[line.len() - 1]])?;
        for group in line.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let value = u32::from_be_bytes(padded);
            output
                .write_all(&[4, 3, 2, 1, 0].map(|power| DIGITS[(value / 85_u32.pow(power) % 85) as usize]))?;
        }
        output.write_all(b"\n")?;
    }
    Ok(())
}
