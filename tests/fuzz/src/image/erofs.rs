//! Reads an image as Linux would, by `fs/erofs/erofs_fs.h`, and panics at whatever that would call corrupt.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

const BLOCK: usize = 4096;
const SLOT: usize = 32;
const DIRENT: usize = 12;
/// The top bits of a mode, for each `FT_*` that a listing can have.
const TYPES: [usize; 8] = [0, 8, 4, 2, 6, 1, 12, 10];

/// By path.
pub type Tree = BTreeMap<Vec<u8>, Node>;

pub struct Node {
    kind: usize,
    pub links: usize,
    pub content: Vec<u8>,
}

struct Image<'a> {
    file: &'a File,
    /// The offsets of the inode table, and of the end.
    table: usize,
    end: usize,
}

impl Node {
    pub fn is_folder(&self) -> bool {
        self.kind == 4
    }

    pub fn is_file(&self) -> bool {
        self.kind == 8
    }
}

fn field(bytes: &[u8], offset: usize, length: usize) -> usize {
    bytes[offset..][..length].iter().rfold(0, |number, byte| number << 8 | usize::from(*byte))
}

pub fn read(file: &File) -> Tree {
    let length = file.metadata().unwrap().len() as usize;
    let header = Image { file, table: 0, end: length }.bytes(1024, 128);
    assert_eq!((field(&header, 0, 4), length % (2 << 20)), (0xe0f5_e1e2, 0));
    let image = Image { file, table: field(&header, 40, 4) * BLOCK, end: field(&header, 36, 4) * BLOCK };
    let root = field(&header, 14, 2);
    // For each inode, the links that it claims and the entries that name it.
    let (mut tree, mut links) = (Tree::new(), BTreeMap::<usize, (usize, usize)>::new());
    let mut folders = vec![(Vec::new(), root, root)];
    while let Some((prefix, folder, parent)) = folders.pop() {
        let entries = listing(&image.node(folder).content);
        assert!(entries.is_sorted_by(|entry, next| entry.0 < next.0), "Linux finds names by binary search");
        assert_eq!(entries.iter().filter(|entry| matches!(&entry.0[..], b"." | b"..")).count(), 2);
        for (name, number, kind) in entries {
            let node = image.node(number);
            let path = [&prefix[..], &name].concat();
            assert!((1..=255).contains(&name.len()) && !name.contains(&b'/') && node.kind == TYPES[kind]);
            assert!(node.kind != 10 || (1..BLOCK).contains(&node.content.len()));
            links.entry(number).or_insert((node.links, 0)).1 += 1;
            match &name[..] {
                b"." => assert_eq!(number, folder),
                b".." => assert_eq!(number, parent),
                _ => {
                    folders.extend(node.is_folder().then(|| ([&path[..], b"/"].concat(), number, folder)));
                    tree.insert(path, node);
                }
            }
        }
    }
    assert!(links.values().all(|(claimed, found)| claimed == found), "a link count is wrong");
    assert_eq!(links.len(), field(&header, 16, 8));
    tree
}

/// Each entry's name, inode and type.
fn listing(content: &[u8]) -> Vec<(Vec<u8>, usize, usize)> {
    let mut entries = Vec::new();
    for block in content.chunks(BLOCK) {
        let dirents = Vec::from_iter(block[..field(block, 8, 2)].chunks(DIRENT));
        let ends = dirents.iter().skip(1).map(|next| field(next, 8, 2)).chain([block.len()]);
        for (dirent, end) in dirents.iter().zip(ends) {
            let name = block[field(dirent, 8, 2)..end].split(|byte| *byte == 0).next().unwrap();
            entries.push((name.into(), field(dirent, 0, 8), field(dirent, 10, 1)));
        }
    }
    entries
}

impl Image<'_> {
    fn bytes(&self, offset: usize, length: usize) -> Vec<u8> {
        assert!(offset + length <= self.end, "{length} bytes at {offset} lie outside the image");
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, offset as u64).unwrap();
        bytes
    }

    fn node(&self, number: usize) -> Node {
        let start = self.table + number * SLOT;
        let format = field(&self.bytes(start, 2), 0, 2);
        let is_extended = format & 1 == 1;
        let has_tail = format >> 1 == 2;
        let inode = self.bytes(start, SLOT << usize::from(is_extended));
        let (links, size) = if is_extended {
            (field(&inode, 44, 4), field(&inode, 8, 8))
        } else {
            (field(&inode, 6, 2), field(&inode, 8, 4))
        };
        let xattr_bytes = field(&inode, 2, 2).checked_sub(1).map_or(0, |words| 12 + 4 * words);
        let xattrs = self.bytes(start + inode.len(), xattr_bytes);
        let mut rest = xattrs.get(12..).unwrap_or_default();
        while !rest.is_empty() {
            rest = &rest[(4 + field(rest, 0, 1) + field(rest, 2, 2)).next_multiple_of(4)..];
        }
        let tail = start + inode.len() + xattr_bytes;
        let tail_bytes = if has_tail { size % BLOCK } else { 0 };
        assert!(tail % BLOCK + tail_bytes <= BLOCK, "a tail crosses a block");
        let first = if size > tail_bytes { field(&inode, 16, 4) * BLOCK } else { 0 };
        let content = [self.bytes(first, size - tail_bytes), self.bytes(tail, tail_bytes)].concat();
        Node { kind: field(&inode, 4, 2) >> 12, links, content }
    }
}
