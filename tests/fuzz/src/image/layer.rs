//! Tar archives whose members collide, link to each other and white each other out.

use tar::{Builder, EntryType, Header};
use thawbox_test_support::{Input, pattern};

const NAMES: [&str; 12] = ["a", "b", "c", "a", "b", "c", ".wh.a", ".wh.b", ".wh..wh..opq", "-", ".", "\x1b"];
const PAX_KEYS: [&str; 9] = [
    "SCHILY.xattr.user.a",
    "SCHILY.xattr.security.capability",
    "SCHILY.xattr.system.posix_acl_access",
    "SCHILY.xattr.other",
    "mtime",
    "uid",
    "gid",
    "size",
    "GNU.sparse.size",
];
/// The most that a sparse member may unpack to. A larger one is as valid, but takes seconds.
const MAX_SPARSE: u64 = 1 << 20;

pub struct Layer {
    pub tar: Vec<u8>,
    pub members: Vec<Member>,
    /// Whether `members` still describes `tar`.
    pub is_intact: bool,
}

pub struct Member {
    pub content: &'static [u8],
    /// The path of a regular file in the root.
    pub plain_file: Option<String>,
}

/// A relative path. Members are never unpacked into a real folder, but it is harmless even if they were.
pub fn path(input: &mut Input) -> String {
    let name = |input: &mut Input| match input.below(64) {
        62 => "x".repeat(input.pick(&[120, 255, 255, 256])),
        63 => "..".into(),
        _ => input.pick(&NAMES).into(),
    };
    Vec::from_iter((0..input.pick(&[1, 1, 1, 2, 2, 3])).map(|_| name(input))).join("/")
}

impl Layer {
    pub fn new(input: &mut Input) -> Self {
        let mut builder = Builder::new(Vec::new());
        let mut members = Vec::new();
        let mut is_intact = true;
        for _ in 0..input.below(6) {
            if input.one_in(48) {
                crowd(&mut builder, input);
                members.push(Member { content: &[], plain_file: None });
            }
            members.push(append(&mut builder, &members, &mut is_intact, input));
        }
        let mut tar = builder.into_inner().unwrap();
        if input.one_in(24) {
            input.damage_names(&mut tar);
            is_intact = false;
        }
        Self { tar, members, is_intact }
    }
}

fn header(kind: EntryType, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

/// Fills a folder, so that its listing ends near the edge of a block.
fn crowd(builder: &mut Builder<Vec<u8>>, input: &mut Input) {
    let padding = "n".repeat(60 + input.below(36) as usize);
    for number in 0..input.below(100) {
        let path = format!("d/{number}{padding}");
        builder.append_data(&mut header(EntryType::Regular, 0), path, &[][..]).unwrap();
    }
}

fn append(
    builder: &mut Builder<Vec<u8>>,
    earlier: &[Member],
    is_intact: &mut bool,
    input: &mut Input,
) -> Member {
    use EntryType::*;
    let is_damaged = input.one_in(24);
    let files = Vec::from_iter(earlier.iter().filter_map(|member| member.plain_file.clone()));
    let kind =
        input.pick(&[Regular, Regular, Regular, Directory, Directory, Symlink, Link, Char, Block, Fifo]);
    let kind = if kind == Link && files.is_empty() && !input.one_in(4) { Regular } else { kind };
    let name = path(input);
    let length = input.pick(&[0, 1, 100, 4095, 4096, 4097, 9000]);
    let content = pattern(input.below(251) as usize, if kind == Regular { length } else { 0 });
    let target = match input.below(8) {
        0..=5 if kind == Link && !files.is_empty() => input.pick(&files),
        7 => "t/".repeat(2000 + input.below(50) as usize),
        _ => path(input),
    };
    let mut header = header(kind, content.len());
    header.set_mode(input.any::<u16>().into());
    header.set_uid(input.pick(&[0, 0, 1000, 70_000]));
    header.set_mtime(input.mostly_below(2));
    header.set_device_major(input.mostly(1) as u32 >> 11).and_then(|()| header.set_device_minor(3)).unwrap();

    let mut records = Vec::new();
    while input.one_in(6) {
        let key = input.pick(&PAX_KEYS);
        let value = match input.below(4) {
            0 => format!("{}{}", input.mostly(1) as i64, input.pick(&["", ".5", ".0000000001"])).into(),
            1 if key.contains("xattr") => pattern(0, input.pick(&[3900, 4030, 0xffff, 0x1_0000])).into(),
            2 => input.bytes(8),
            _ => content.len().to_string().into_bytes(),
        };
        // This size counts instead of the header's.
        *is_intact &= key != "size" || value == content.len().to_string().as_bytes();
        records.push((key, value));
    }
    let gnu = header.as_gnu_mut().unwrap();
    for (key, text, field) in [("path", &name, &mut gnu.name), ("linkpath", &target, &mut gnu.linkname)] {
        match field.get_mut(..text.len()) {
            Some(field) => field.copy_from_slice(text.as_bytes()),
            None => records.push((key, text.clone().into())),
        }
    }
    builder.append_pax_extensions(records.iter().map(|(key, value)| (*key, &value[..]))).unwrap();
    if is_damaged {
        *is_intact = false;
        damage(&mut header, input);
    }
    header.set_cksum();
    builder.append(&header, content).unwrap();
    Member { content, plain_file: (kind == Regular && ["a", "b", "c"].contains(&&*name)).then_some(name) }
}

fn damage(header: &mut Header, input: &mut Input) {
    let mut bytes = header.as_bytes().to_vec();
    let stored = header.size().unwrap();
    match input.below(4) {
        0 => header.set_entry_type(EntryType::new(input.pick(b"SLKxg7\0V"))),
        1 => header.set_size(input.mostly_below(10_000)),
        _ => {
            input.damage_names(&mut bytes);
            bytes.resize(size_of::<Header>(), 0);
            header.as_mut_bytes().copy_from_slice(&bytes);
        }
    }
    if let Some(gnu) = header.entry_type().is_gnu_sparse().then(|| header.as_gnu_mut()).flatten() {
        let hole = input.below(MAX_SPARSE / 512) * 512;
        gnu.sparse[0].set_offset(input.mostly(hole));
        gnu.sparse[0].set_length(input.mostly(stored));
        gnu.set_real_size(input.mostly(hole + stored).min(2 * MAX_SPARSE));
    }
}
