//! The guest agent's program, and the initramfs from which a kernel starts such a program.

mod cpio;

use cpio::{Archive, Node};

/// The agent's program, which is the `/init` of every sandbox.
pub static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/program"));

/// The BLAKE3 digest of the agent's program.
pub const AGENT_DIGEST: [u8; 32] = *include_bytes!(concat!(env!("OUT_DIR"), "/program.digest"));

/// An uncompressed cpio archive of `/init`, `/dev/console`, `/dev/null` and the `extra` regular files, each
/// a name in the root and its contents. Equal arguments give equal bytes.
///
/// # Panics
///
/// If a file has 4 GiB or more, which the format cannot hold.
pub fn archive(init: &[u8], extra: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = Archive::default();
    archive.add("init", 0o755, Node::File(init));
    archive.add("dev", 0o755, Node::Folder);
    archive.add("dev/console", 0o600, Node::CharacterDevice { major: 5, minor: 1 });
    // On a kernel without a console, Rust's runtime opens this as stdio, and aborts if it cannot.
    archive.add("dev/null", 0o666, Node::CharacterDevice { major: 1, minor: 3 });

    for (name, contents) in extra {
        archive.add(name, 0o644, Node::File(contents));
    }
    archive.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry's name, mode and contents, read the way the kernel does.
    fn entries(archive: &[u8]) -> Vec<(&str, usize, &[u8])> {
        let text = |start: usize, length: usize| str::from_utf8(&archive[start..start + length]).unwrap();
        let mut entries = Vec::new();
        let mut at = 0;
        while at < archive.len() {
            assert_eq!(text(at, 6), "070701");
            let field = |index: usize| usize::from_str_radix(text(at + 6 + 8 * index, 8), 16).unwrap();
            let mode = field(1);
            let size = field(6);
            let name_size = field(11);
            let data = (at + 110 + name_size).next_multiple_of(4);
            entries.push((text(at + 110, name_size - 1), mode, &archive[data..data + size]));
            at = (data + size).next_multiple_of(4);
        }
        entries
    }

    #[test]
    fn the_kernel_finds_each_entry() {
        let archive = archive(AGENT, &[("a", b"abcde"), ("empty", b"")]);
        let entries = entries(&archive);
        assert!(entries[0] == ("init", 0o100755, AGENT));
        let rest: [(&str, usize, &[u8]); 6] = [
            ("dev", 0o40755, b""),
            ("dev/console", 0o20600, b""),
            ("dev/null", 0o20666, b""),
            ("a", 0o100644, b"abcde"),
            ("empty", 0o100644, b""),
            ("TRAILER!!!", 0, b""),
        ];
        assert_eq!(entries[1..], rest);
    }

    #[test]
    fn the_agent_has_a_fixed_address_and_needs_no_loader() {
        const ET_EXEC: usize = 2;
        const PT_INTERP: usize = 3;
        let short = |at: usize| usize::from(u16::from_le_bytes([AGENT[at], AGENT[at + 1]]));
        assert_eq!(&AGENT[..4], b"\x7fELF");
        assert_eq!(short(16), ET_EXEC);
        let table = short(32);
        let entry_size = short(54);
        let count = short(56);
        assert!((0..count).all(|index| short(table + index * entry_size) != PT_INTERP));
    }

    #[test]
    fn the_agent_does_not_record_where_it_was_built() {
        let workspace = env!("CARGO_MANIFEST_DIR").strip_suffix("guest-agent/initramfs").unwrap();
        let sources = format!("{workspace}guest-agent");
        assert!(!AGENT.windows(sources.len()).any(|window| window == sources.as_bytes()));
        assert!(!AGENT.windows(8).any(|window| window == b"/.cargo/"));
    }
}
