//! Undoes a stream's compression, which is told from its first bytes because media types are often wrong.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::ImportError;
use crate::Error;

const MAGIC_BYTES: u64 = 10;
const BUFFER_BYTES: usize = 128 << 10;
/// `ruzstd` limits the window, and so its memory, in every frame but the first. So this one goes first.
const EMPTY_ZSTD_FRAME: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd, 0x20, 0, 1, 0, 0];

/// The content of a stream that is in gzip or zstd, or is not compressed.
pub fn decode<'a>(mut stream: impl Read + 'a) -> Result<Box<dyn Read + 'a>, Error> {
    let mut magic = Vec::new();
    (&mut stream).take(MAGIC_BYTES).read_to_end(&mut magic).map_err(Error::Archive)?;
    let stream = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(magic.clone()).chain(stream));
    match magic[..] {
        [0x1f, 0x8b, 8, ..] => Ok(Box::new(MultiGzDecoder::new(stream))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Box::new(Zstd {
            stream: EMPTY_ZSTD_FRAME.chain(stream),
            frame: FrameDecoder::new(),
            in_frame: false,
        })),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Err(ImportError::UnknownCompression("xz").into()),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
            Err(ImportError::UnknownCompression("bzip2").into())
        }
        _ => Ok(Box::new(stream)),
    }
}

/// `ruzstd` reads one frame. A `zstd:chunked` layer has one for each file, and frames to be skipped.
struct Zstd<R> {
    stream: R,
    frame: FrameDecoder,
    in_frame: bool,
}

impl<R: BufRead> Zstd<R> {
    fn begin_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.stream) {
            Ok(()) => self.in_frame = true,
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length, ..
            })) => {
                if io::copy(&mut (&mut self.stream).take(length.into()), &mut io::sink())? < length.into() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Err(cause) => return Err(io::Error::other(cause)),
        }
        Ok(())
    }

    fn end_frame(&mut self) -> io::Result<()> {
        self.in_frame = false;
        match self.frame.get_checksum_from_data() {
            Some(stated) if Some(stated) != self.frame.get_calculated_checksum() => {
                Err(io::Error::other("a zstd frame does not match its checksum"))
            }
            _ => Ok(()),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if !self.in_frame {
                if self.stream.fill_buf()?.is_empty() {
                    return Ok(0);
                }
                self.begin_frame()?;
            } else if self.frame.can_collect() > 0 {
                return self.frame.read(buffer);
            } else if self.frame.is_finished() {
                self.end_frame()?;
            } else {
                let one_block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.stream, one_block).map_err(io::Error::other)?;
            }
        }
    }
}
