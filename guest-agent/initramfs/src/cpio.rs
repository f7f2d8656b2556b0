//! Writes the "newc" cpio format, the one that Linux unpacks at boot.

const MAGIC: &[u8] = b"070701";
const ALIGNMENT: usize = 4;

/// What a name in the archive stands for.
pub enum Node<'a> {
    File(&'a [u8]),
    Folder,
    CharacterDevice { major: u32, minor: u32 },
}

/// An archive in which root owns everything and all times are zero.
#[derive(Default)]
pub struct Archive {
    bytes: Vec<u8>,
    entries: u32,
}

impl Archive {
    pub fn add(&mut self, name: &str, permissions: u32, node: Node) {
        match node {
            Node::File(contents) => self.entry(name, 0o100000 | permissions, (0, 0), contents),
            Node::Folder => self.entry(name, 0o040000 | permissions, (0, 0), &[]),
            Node::CharacterDevice { major, minor } => {
                self.entry(name, 0o020000 | permissions, (major, minor), &[])
            }
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.entry("TRAILER!!!", 0, (0, 0), &[]);
        self.bytes
    }

    fn entry(&mut self, name: &str, mode: u32, (major, minor): (u32, u32), contents: &[u8]) {
        self.entries += 1;
        let [size, name_size] = [contents.len(), name.len() + 1]
            .map(|size| u32::try_from(size).expect("cpio sizes have 32 bits"));
        let inode = self.entries;
        let owner = 0;
        let links = 1;
        let time = 0;
        let disk = 0;
        let checksum = 0;
        self.bytes.extend(MAGIC);
        for field in
            [inode, mode, owner, owner, links, time, size, disk, disk, major, minor, name_size, checksum]
        {
            self.bytes.extend(format!("{field:08x}").bytes());
        }
        self.padded(&[name.as_bytes(), b"\0"].concat());
        self.padded(contents);
    }

    fn padded(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(ALIGNMENT), 0);
    }
}
