//! FUSE requests that are near enough to sense to get past parsing.

use thawbox_test_support::fuse::*;
use thawbox_test_support::{Input, reached};

use crate::devices::fs::tests::Guest;

const FSYNC: u32 = 20;
const BATCH_FORGET: u32 = 42;
const LSEEK: u32 = 46;
const LAST_OPCODE: u64 = 53;
const HEADER: usize = 40;

/// The opcodes that change the most, or that need several tries to get anywhere.
const FAVOURED: [u32; 12] =
    [LOOKUP, SETATTR, MKDIR, UNLINK, RENAME, LINK, OPEN, READ, WRITE, SETLKW, CREATE, RENAME2];
const NAMES: [&str; 16] = [
    "file",
    "folder",
    "new",
    "other",
    "link",
    "hidden",
    "kept",
    "above",
    "secret",
    "HIDDEN",
    "single",
    "share",
    "..",
    "../outside",
    ".",
    "",
];
const MODES: [u32; 8] = [0o100644, 0o106755, 0o42777, 0, 0o20666, 0o60666, 0o10644, 0o140644];
const FLAGS: [i32; 6] = [
    libc::O_RDWR,
    libc::O_RDONLY,
    libc::O_WRONLY | libc::O_APPEND,
    libc::O_RDWR | libc::O_TRUNC,
    libc::O_EXCL,
    3,
];

/// The nodes and open files that the guest has been told of.
pub struct Known {
    folders: Vec<u64>,
    nodes: Vec<u64>,
    files: Vec<File>,
    unique: u64,
}

impl Known {
    /// Looks up what there is, and opens what it can.
    pub fn look_up_all(guest: &mut Guest) -> Self {
        let mut find = |paths: &[&str]| Vec::from_iter(paths.iter().map(|path| guest.find(path)));
        let mut folders = find(&["share", "share/folder", "share/kept", "share/above", "frozen", "single"]);
        let nodes = find(&["share/file", "share/kept/file", "frozen/file", "single/file", "share/link"]);
        let mut open = |node| guest.open(node, READ_WRITE).or_else(|_| guest.open(node, READ_ONLY)).unwrap();
        let files = [0, 0, 1, 2, 3].map(|index| open(nodes[index])).into();
        let nodes = [nodes, folders.clone(), vec![0, ROOT, 2]].concat();
        folders.extend([folders[0]; 6]);
        Self { folders, nodes, files, unique: 1 << 20 }
    }

    /// Takes note of the body of a reply that is no error.
    pub fn learn(&mut self, opcode: u32, reply: &[u8]) {
        match (opcode, reply.len()) {
            (LOOKUP | SYMLINK | MKNOD | MKDIR | LINK | CREATE, 128..) => {
                let node = word(reply, 0);
                self.nodes.push(node);
                self.folders.extend((opcode == MKDIR).then_some(node));
                self.files.extend((reply.len() >= 136).then(|| File { node, handle: word(reply, 128) }));
                reached("new entry");
            }
            (OPEN, 8..) => self.files.push(File { node: self.nodes[0], handle: word(reply, 0) }),
            (RENAME | RENAME2, _) => reached("moved entry"),
            (WRITE, _) => reached("written file"),
            _ => {}
        }
    }

    /// An opcode, and a request that has it.
    pub fn request(&mut self, input: &mut Input) -> (u32, Vec<u8>) {
        let opcode = if input.any() { input.pick(&FAVOURED) } else { input.below(LAST_OPCODE + 1) as u32 };
        // Each would wait for the host's whole file system.
        let opcode = if opcode == SYNCFS { FSYNC } else { opcode };
        let (node, words) = self.arguments(opcode, input);
        let words: Vec<_> = words.into_iter().map(|word| input.mostly(word)).collect();
        self.unique += 2;
        let names = [input.pick(&NAMES), input.pick(&NAMES)];
        let mut bytes = message(opcode, self.unique, input.mostly(node), &words, &names);
        if input.one_in(16) {
            let mut body = bytes.split_off(HEADER);
            input.damage_names(&mut body);
            bytes.extend(body);
        }
        (opcode, bytes)
    }

    /// The node that a request is about, and the words that come before its names.
    fn arguments(&self, opcode: u32, input: &mut Input) -> (u64, Vec<u64>) {
        let folder = input.pick(&self.folders);
        let any = input.pick(&self.nodes);
        let File { node, handle } = input.pick(&self.files);
        let mode = input.pick(&MODES);
        let flags = input.pick(&FLAGS) as u32;
        let offset = input.pick(&[0, 0, 3, 4096, 100_000, 200_000]);
        match opcode {
            LOOKUP | SYMLINK | UNLINK | RMDIR => (folder, vec![]),
            MKDIR => (folder, vec![mode.into()]),
            MKNOD => (folder, vec![pair(mode, 0x103), 0]),
            CREATE => (folder, vec![pair(flags, mode), 0]),
            LINK => (folder, vec![any]),
            RENAME => (folder, vec![input.pick(&self.folders)]),
            RENAME2 => (folder, vec![input.pick(&self.folders), input.below(5)]),
            READDIR | READDIRPLUS => (folder, vec![0, input.below(4), input.pick(&[4096, 200, 30]), 0, 0]),
            OPEN => (any, vec![flags.into()]),
            GETATTR => (input.pick(&[node, any]), vec![input.below(2), handle]),
            SETATTR => {
                let uid = pair(0, input.below(3) as u32);
                let gid = input.below(3);
                let words = vec![input.below(512), handle, offset, 0, 1, 1, 1, 0, pair(0, mode), uid, gid];
                (input.pick(&[node, any]), words)
            }
            READ => (node, vec![handle, offset, 4096, 0, 0]),
            WRITE => (node, vec![handle, offset, pair(2, input.pick(&[0, 1, 4])), 0, flags.into()]),
            FALLOCATE => (node, vec![handle, offset, input.below(200_000), input.pick(&[0, 1, 3, 16, 17])]),
            GETLK | SETLK | SETLKW => {
                let owner = input.below(3);
                let end = input.pick(&[i64::MAX as u64, 4096]);
                (node, vec![handle, owner, offset, end, input.pick(&[1, 1, 0, 2]), input.below(2)])
            }
            RELEASE | FSYNC | FLUSH | LSEEK => (node, vec![handle, input.below(4), input.below(5)]),
            FORGET | BATCH_FORGET => (any, vec![input.below(3), node, 1]),
            INIT => (0, vec![pair(7, 39), input.any(), input.any()]),
            _ => (any, input.several(6, Input::edge)),
        }
    }
}
