//! Encodes the extended attributes that follow an inode.

use crate::tree::Attributes;

/// `struct erofs_xattr_ibody_header`, all zeros: no filter and no shared attributes.
const HEADER_BYTES: usize = 12;
const WORD_BYTES: usize = 4;
const MAX_BYTES: usize = HEADER_BYTES + (u16::MAX as usize - 1) * WORD_BYTES;

/// The prefixes that are stored as a number. Linux shows no others, so they are left out.
const PREFIXES: [(&[u8], u8); 5] = [
    (b"user.", 1),
    (b"system.posix_acl_access", 2),
    (b"system.posix_acl_default", 3),
    (b"trusted.", 4),
    (b"security.", 6),
];

/// Whether the format's length fields can describe these attributes. Only those may be encoded.
pub fn fit(attributes: &Attributes) -> bool {
    entries(attributes).all(|(_, name, value)| name.len() <= 0xff && value.len() <= 0xffff)
        && encode(attributes).len() <= MAX_BYTES
}

pub fn encode(attributes: &Attributes) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (prefix, name, value) in entries(attributes) {
        bytes.resize(bytes.len().max(HEADER_BYTES), 0);
        bytes.extend([name.len() as u8, prefix]);
        bytes.extend((value.len() as u16).to_le_bytes());
        bytes.extend(name);
        bytes.extend(value);
        bytes.resize(bytes.len().next_multiple_of(WORD_BYTES), 0);
    }
    bytes
}

/// The inode's `i_xattr_icount`: one for the header and one for each further word.
pub fn count_field(encoded: &[u8]) -> u16 {
    encoded.len().checked_sub(HEADER_BYTES).map_or(0, |bytes| (1 + bytes / WORD_BYTES) as u16)
}

fn entries(attributes: &Attributes) -> impl Iterator<Item = (u8, &[u8], &[u8])> {
    attributes.xattrs.iter().filter_map(|(name, value)| {
        PREFIXES.iter().find_map(|&(prefix, number)| Some((number, name.strip_prefix(prefix)?, &value[..])))
    })
}
