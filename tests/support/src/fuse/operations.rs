//! One method for each FUSE request that tests make.

use rustix::io::Errno;

use super::*;

const ENTRY: usize = 128;

impl<C: Connection> Client<C> {
    fn entry(&mut self, opcode: u32, node: u64, words: &[u64], texts: &[&str]) -> Reply<u64> {
        Ok(word(&self.ask(opcode, node, words, texts)?, 0))
    }

    pub fn lookup(&mut self, at: At) -> Reply<u64> {
        self.entry(LOOKUP, at.0, &[], &[at.1])
    }

    /// The node at a path that begins with a volume's name.
    pub fn find(&mut self, path: &str) -> u64 {
        path.split('/').fold(ROOT, |folder, name| self.lookup((folder, name)).expect(path))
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

    pub fn chown(&mut self, node: u64, uid: u32, gid: u32) -> Reply<()> {
        self.ask(SETATTR, node, &[2 | 4, 0, 0, 0, 0, 0, 0, 0, 0, pair(0, uid), gid.into()], &[]).map(drop)
    }

    /// A file's user, group and permission bits.
    pub fn ownership(&mut self, node: u64) -> (u32, u32, u32) {
        let reply = self.ask(GETATTR, node, &[0, 0], &[]).unwrap();
        let [mode, uid, gid] = [76, 84, 88].map(|offset| word(&reply, offset) as u32);
        (uid, gid, mode & 0o7777)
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
        let flags = READ_WRITE | (libc::O_CREAT | libc::O_TRUNC) as u32;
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
        let mut names = Vec::new();
        let mut offset = 0;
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
                offset = word(dirent, 8);
                rest = &dirent[(24 + length).next_multiple_of(8)..];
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
    pub fn alter(&mut self, node: u64) -> [Option<Errno>; 6] {
        let [writing, both] = [WRITE_ONLY, READ_WRITE].map(|access| self.open(node, access).map(drop));
        [
            writing,
            both,
            self.truncate(node, 0),
            self.chmod(node, 0o777),
            self.backdate(node),
            self.chown(node, 5, 5),
        ]
        .map(Result::err)
    }
}
