//! The guest's side of a test. Messages are laid out here from Linux's `fuse.h`, as 64-bit words and then
//! texts, so that a mistake in the server's own definitions cannot cancel out.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use thawbox_protocol::monitor::Share;

use crate::devices::fs::Fs;
use crate::devices::virtio::driver::{Driver, RUNNING};

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const READLINK: u32 = 5;
pub const SYMLINK: u32 = 6;
pub const MKNOD: u32 = 8;
pub const MKDIR: u32 = 9;
pub const UNLINK: u32 = 10;
pub const RMDIR: u32 = 11;
pub const RENAME: u32 = 12;
pub const LINK: u32 = 13;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const SETXATTR: u32 = 21;
pub const REMOVEXATTR: u32 = 24;
pub const FLUSH: u32 = 25;
pub const INIT: u32 = 26;
pub const READDIR: u32 = 28;
pub const GETLK: u32 = 31;
pub const SETLK: u32 = 32;
pub const SETLKW: u32 = 33;
pub const CREATE: u32 = 35;
pub const FALLOCATE: u32 = 43;
pub const READDIRPLUS: u32 = 44;
pub const RENAME2: u32 = 45;
pub const COPY_FILE_RANGE: u32 = 47;
pub const TMPFILE: u32 = 51;

/// The node that holds the shares.
pub const TOP: u64 = 1;
/// The thread that makes every request.
pub const THREAD: u32 = 77;
pub const REQUESTS: usize = 1;

pub const READING: u32 = 0;
pub const WRITING: u32 = 1;
pub const BOTH: u32 = 2;
pub const EXCHANGE: u32 = 2;
pub const WHITEOUT: u32 = 4;

const OUT_HEADER: usize = 16;
const ENTRY: usize = 128;
const REPLY_ROOM: usize = 8192;
const PATIENCE: Duration = Duration::from_secs(30);

pub type Reply<T = Vec<u8>> = Result<T, Errno>;
/// A folder's node, and a name in it.
pub type At<'a> = (u64, &'a str);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct File {
    pub node: u64,
    pub handle: u64,
}

pub struct Guest {
    pub driver: Driver,
    unique: u64,
    /// Replies that have not been claimed, by request.
    arrived: BTreeMap<u64, Reply>,
}

/// Two 32-bit fields.
pub fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

pub fn word(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(bytes[offset..][..8].try_into().unwrap())
}

pub fn message(opcode: u32, unique: u64, node: u64, words: &[u64], texts: &[&str]) -> Vec<u8> {
    let length = 40 + 8 * words.len() + texts.iter().map(|text| text.len() + 1).sum::<usize>();
    let header = [pair(length as u32, opcode), unique, node, 0, THREAD.into()];
    let words = header.iter().chain(words).flat_map(|word| word.to_le_bytes());
    words.chain(texts.iter().flat_map(|text| text.bytes().chain([0]))).collect()
}

impl Guest {
    pub fn start(shares: &[Share]) -> Self {
        Self::of(Fs::new(shares).unwrap())
    }

    pub fn of(device: Fs) -> Self {
        let mut guest = Self { driver: Driver::start(device), unique: 0, arrived: BTreeMap::new() };
        guest.ask(INIT, 0, &[pair(7, 39), pair(0, u32::MAX), u32::MAX.into()], &[]).unwrap();
        guest
    }

    /// A guest with one share, and the node of that.
    pub fn mount(share: Share) -> (Self, u64) {
        let mut guest = Self::start(std::slice::from_ref(&share));
        let root = guest.find(&share.name);
        (guest, root)
    }

    /// A copy that is restored from this one's saved state.
    pub fn fork(&self, shares: &[Share]) -> Self {
        let driver = self.driver.fork(Fs::new(shares).unwrap());
        Self { driver, unique: self.unique, arrived: self.arrived.clone() }
    }

    /// Makes a request, and returns its number.
    pub fn send(&mut self, opcode: u32, node: u64, words: &[u64], texts: &[&str]) -> u64 {
        self.unique += 2;
        let request = message(opcode, self.unique, node, words, texts);
        let (header, body) = request.split_at(40);
        self.driver.recycle();
        self.driver.offer(REQUESTS, &[header, body], &[OUT_HEADER, REPLY_ROOM]);
        self.unique
    }

    /// The reply to a request, if it has come.
    pub fn poll(&mut self, request: u64) -> Option<Reply> {
        while let Some(used) = self.driver.collect(REQUESTS) {
            let first = word(&used.bytes, 0);
            assert_eq!(first as u32 as usize, used.written);
            let reply = match (first >> 32) as i32 {
                0 => Ok(used.bytes[OUT_HEADER..used.written].to_vec()),
                error => Err(Errno::from_raw_os_error(-error)),
            };
            self.arrived.insert(word(&used.bytes, 8), reply);
        }
        assert_eq!(self.driver.status(), RUNNING);
        self.arrived.remove(&request)
    }

    /// Makes no request meanwhile, so the device has to wake itself.
    pub fn wait(&mut self, request: u64) -> Reply {
        let began = Instant::now();
        loop {
            if let Some(reply) = self.poll(request) {
                return reply;
            }
            assert!(began.elapsed() < PATIENCE, "request {request} was never answered");
            thread::yield_now();
        }
    }

    /// Makes a request that must be answered at once.
    pub fn ask(&mut self, opcode: u32, node: u64, words: &[u64], texts: &[&str]) -> Reply {
        let request = self.send(opcode, node, words, texts);
        self.poll(request).expect("the request does not wait")
    }

    fn entry(&mut self, opcode: u32, node: u64, words: &[u64], texts: &[&str]) -> Reply<u64> {
        Ok(word(&self.ask(opcode, node, words, texts)?, 0))
    }

    pub fn lookup(&mut self, at: At) -> Reply<u64> {
        self.entry(LOOKUP, at.0, &[], &[at.1])
    }

    /// The node at a path that begins with a share's name.
    pub fn find(&mut self, path: &str) -> u64 {
        path.split('/').fold(TOP, |folder, name| self.lookup((folder, name)).expect(path))
    }

    pub fn size(&mut self, node: u64) -> Reply<u64> {
        Ok(word(&self.ask(GETATTR, node, &[0, 0], &[])?, 24))
    }

    fn setattr(&mut self, node: u64, valid: u64, handle: u64, size: u64, mode: u32) -> Reply<()> {
        self.ask(SETATTR, node, &[valid, handle, size, 0, 1, 1, 0, 0, pair(0, mode), 0, 0], &[]).map(drop)
    }

    pub fn chmod(&mut self, node: u64, mode: u32) -> Reply<()> {
        self.setattr(node, 1, 0, 0, mode)
    }

    pub fn truncate(&mut self, node: u64, size: u64) -> Reply<()> {
        self.setattr(node, 8, 0, size, 0)
    }

    pub fn ftruncate(&mut self, file: File, size: u64) -> Reply<()> {
        self.setattr(file.node, 8 | 64, file.handle, size, 0)
    }

    /// Dates a file to 1970.
    pub fn backdate(&mut self, node: u64) -> Reply<()> {
        self.setattr(node, 16 | 32, 0, 0, 0)
    }

    pub fn mkdir(&mut self, at: At) -> Reply<u64> {
        self.entry(MKDIR, at.0, &[0o755], &[at.1])
    }

    pub fn mknod(&mut self, at: At, mode: u32, device: u32) -> Reply<u64> {
        self.entry(MKNOD, at.0, &[pair(mode, device), 0], &[at.1])
    }

    pub fn symlink(&mut self, at: At, target: &str) -> Reply<u64> {
        self.entry(SYMLINK, at.0, &[], &[at.1, target])
    }

    pub fn link(&mut self, at: At, original: u64) -> Reply<u64> {
        self.entry(LINK, at.0, &[original], &[at.1])
    }

    pub fn unlink(&mut self, at: At) -> Reply<()> {
        self.ask(UNLINK, at.0, &[], &[at.1]).map(drop)
    }

    pub fn rmdir(&mut self, at: At) -> Reply<()> {
        self.ask(RMDIR, at.0, &[], &[at.1]).map(drop)
    }

    pub fn rename(&mut self, from: At, to: At) -> Reply<()> {
        self.ask(RENAME, from.0, &[to.0], &[from.1, to.1]).map(drop)
    }

    pub fn rename2(&mut self, from: At, to: At, flags: u32) -> Reply<()> {
        self.ask(RENAME2, from.0, &[to.0, flags.into()], &[from.1, to.1]).map(drop)
    }

    pub fn create(&mut self, at: At, mode: u32) -> Reply<File> {
        let flags = BOTH | (libc::O_CREAT | libc::O_TRUNC) as u32;
        let reply = self.ask(CREATE, at.0, &[pair(flags, libc::S_IFREG | mode), 0], &[at.1])?;
        Ok(File { node: word(&reply, 0), handle: word(&reply, ENTRY) })
    }

    pub fn open(&mut self, node: u64, flags: u32) -> Reply<File> {
        Ok(File { node, handle: self.entry(OPEN, node, &[flags.into()], &[])? })
    }

    pub fn open_path(&mut self, path: &str, flags: u32) -> File {
        let node = self.find(path);
        self.open(node, flags).expect(path)
    }

    pub fn release(&mut self, file: File) {
        self.ask(RELEASE, file.node, &[file.handle, 0, 0], &[]).unwrap();
    }

    pub fn read(&mut self, file: File) -> Reply<String> {
        Ok(String::from_utf8(self.ask(READ, file.node, &[file.handle, 0, 4096, 0, 0], &[])?).unwrap())
    }

    fn transfer(&mut self, file: File, offset: u64, flags: u64, text: &str) -> Reply<()> {
        let written =
            self.entry(WRITE, file.node, &[file.handle, offset, text.len() as u64, 0, flags], &[text])?;
        assert_eq!(written, text.len() as u64);
        Ok(())
    }

    pub fn write(&mut self, file: File, offset: u64, text: &str) -> Reply<()> {
        self.transfer(file, offset, 0, text)
    }

    /// As a guest that takes the file to be empty.
    pub fn append(&mut self, file: File, text: &str) -> Reply<()> {
        self.transfer(file, 0, libc::O_APPEND as u64, text)
    }

    pub fn fallocate(&mut self, file: File, length: u64, mode: i32) -> Reply<()> {
        self.ask(FALLOCATE, file.node, &[file.handle, 0, length, mode as u64], &[]).map(drop)
    }

    /// The sorted names in a folder, without `.` and `..`, by `READDIR` or `READDIRPLUS`.
    pub fn list(&mut self, opcode: u32, folder: u64) -> Reply<Vec<String>> {
        let (mut names, mut offset) = (Vec::new(), 0);
        loop {
            let page = self.ask(opcode, folder, &[0, offset, 4096, 0, 0], &[])?;
            if page.is_empty() {
                names.retain(|name| name != "." && name != "..");
                names.sort();
                return Ok(names);
            }
            let mut rest = &page[..];
            while !rest.is_empty() {
                let dirent = &rest[if opcode == READDIRPLUS { ENTRY } else { 0 }..];
                let length = word(dirent, 16) as u32 as usize;
                names.push(String::from_utf8_lossy(&dirent[24..][..length]).into_owned());
                (offset, rest) = (word(dirent, 8), &dirent[(24 + length).next_multiple_of(8)..]);
            }
        }
    }

    /// Tries each way to put something at `at`, with the file `spare` as material. Returns each one's error.
    pub fn put(&mut self, at: At, spare: At) -> [Option<Errno>; 8] {
        let original = self.lookup(spare).unwrap();
        [
            self.create(at, 0o644).err(),
            self.mknod(at, libc::S_IFREG | 0o644, 0).err(),
            self.mkdir(at).err(),
            self.symlink(at, "target").err(),
            self.link(at, original).err(),
            self.rename(spare, at).err(),
            self.rename2(spare, at, 0).err(),
            self.rename2(spare, at, EXCHANGE).err(),
        ]
    }

    /// Tries each way to take away what is at `at`.
    pub fn take(&mut self, at: At, spare: At) -> [Option<Errno>; 4] {
        [self.unlink(at), self.rmdir(at), self.rename(at, spare), self.rename2(at, spare, EXCHANGE)]
            .map(Result::err)
    }

    /// Tries each way to change a file by its node.
    pub fn alter(&mut self, node: u64) -> [Option<Errno>; 5] {
        let [writing, both] = [WRITING, BOTH].map(|access| self.open(node, access).map(drop));
        [writing, both, self.truncate(node, 0), self.chmod(node, 0o777), self.backdate(node)].map(Result::err)
    }
}
