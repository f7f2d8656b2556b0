//! Lets QEMU boot thawbox's kernel, which has only the 64-bit entry point.
//!
//! QEMU loads an ELF file only if a note names a 32-bit PVH entry point. So a copy of the kernel gets such a
//! note, and one more segment: what Linux's 64-bit boot protocol asks for, and code that switches to it.

const PAGE: usize = 4096;
/// Where the added segment is loaded, and the offsets of its parts.
const BASE: u32 = 1 << 20;
const CODE: usize = 0;
const GDT: usize = 0x100;
const GDT_POINTER: usize = 0x120;
const NOTE: usize = 0x140;
const BOOT_PARAMS: usize = PAGE;
const PAGE_TABLES: usize = 2 * PAGE;
const SEGMENT_BYTES: usize = 5 * PAGE;

const ELF64_MAGIC: &[u8] = b"\x7fELF\x02\x01";
const ELF_ENTRY: usize = 24;
const ELF_HEADERS: usize = 32;
const ELF_HEADER_COUNT: usize = 56;
const HEADER_BYTES: usize = 56;
const PT_LOAD: u32 = 1;
const PT_NOTE: u32 = 4;
const NOTE_BYTES: usize = 24;
const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

const E820_COUNT: usize = 0x1e8;
const COMMAND_LINE: usize = 0x228;
const E820_TABLE: usize = 0x2d0;
/// The firmware keeps its MP table here.
const BASE_MEMORY_END: u64 = 0x9_fc00;
/// The `microvm` machine puts the rest of its memory above 4 GiB.
const LOW_MEMORY_END: u64 = 3 << 30;

/// The kernel with an entry point for a machine with `memory` bytes, if it is a 64-bit ELF file.
pub fn with_entry(mut kernel: Vec<u8>, memory: u64) -> Option<Vec<u8>> {
    if !kernel.starts_with(ELF64_MAGIC) {
        return None;
    }
    let entry = u32::try_from(u64::from_le_bytes(field(&kernel, ELF_ENTRY)?)).ok()?;
    let table = usize::try_from(u64::from_le_bytes(field(&kernel, ELF_HEADERS)?)).ok()?;
    let count = usize::from(u16::from_le_bytes(field(&kernel, ELF_HEADER_COUNT)?));
    let old = kernel.get(table..)?.get(..count * HEADER_BYTES)?.chunks(HEADER_BYTES);
    let mut headers: Vec<_> =
        old.filter(|header| header.starts_with(&PT_LOAD.to_le_bytes())).map(Vec::from).collect();

    let start = kernel.len().next_multiple_of(PAGE);
    headers.push(header(PT_LOAD, start, 0, SEGMENT_BYTES));
    headers.push(header(PT_NOTE, start, NOTE, NOTE_BYTES));
    kernel.resize(start, 0);
    kernel.extend(segment(entry, memory));
    kernel.extend(headers.concat());
    put(&mut kernel, ELF_HEADERS, &((start + SEGMENT_BYTES) as u64).to_le_bytes());
    put(&mut kernel, ELF_HEADER_COUNT, &u16::try_from(headers.len()).ok()?.to_le_bytes());
    Some(kernel)
}

/// A program header for a part of the segment, which is at `start` in the file.
fn header(kind: u32, start: usize, offset: usize, length: usize) -> Vec<u8> {
    let loaded_at = address(offset).into();
    let length = length as u64;
    let alignment = 4;
    let fields = [kind.into(), (start + offset) as u64, loaded_at, loaded_at, length, length, alignment];
    fields.map(u64::to_le_bytes).concat()
}

fn segment(entry: u32, memory: u64) -> Vec<u8> {
    let mut segment = vec![0; SEGMENT_BYTES];
    put(&mut segment, CODE, &code(entry));
    // Linux expects flat code and data at the selectors 0x10 and 0x18.
    put(
        &mut segment,
        GDT,
        &[0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff].map(u64::to_le_bytes).concat(),
    );
    put(&mut segment, GDT_POINTER, &[&31_u16.to_le_bytes()[..], &address(GDT).to_le_bytes()].concat());
    let note = [4, 8, XEN_ELFNOTE_PHYS32_ENTRY, u32::from_le_bytes(*b"Xen\0"), address(CODE), 0];
    put(&mut segment, NOTE, &note.map(u32::to_le_bytes).concat());
    describe_memory(&mut segment[BOOT_PARAMS..], memory);
    map_first_gibibyte(&mut segment[PAGE_TABLES..]);
    segment
}

/// Entered in protected mode, with PVH's start information at `ebx`.
fn code(entry: u32) -> Vec<u8> {
    let with = |opcode: &[u8], operand: u32| [opcode, &operand.to_le_bytes()].concat();
    [
        vec![0x8b, 0x43, 24],                               // mov eax, [ebx + cmdline_paddr]
        with(&[0xa3], address(BOOT_PARAMS + COMMAND_LINE)), // mov [cmd_line_ptr], eax
        with(&[0x0f, 0x01, 0x15], address(GDT_POINTER)),    // lgdt
        with(&[0xb8], 1 << 5),                              // mov eax, PAE
        vec![0x0f, 0x22, 0xe0],                             // mov cr4, eax
        with(&[0xb8], address(PAGE_TABLES)),                // mov eax, the top table
        vec![0x0f, 0x22, 0xd8],                             // mov cr3, eax
        with(&[0xb9], 0xc000_0080),                         // mov ecx, EFER
        vec![0x0f, 0x32],                                   // rdmsr
        with(&[0x0d], 1 << 8),                              // or eax, LME
        vec![0x0f, 0x30],                                   // wrmsr
        with(&[0xb8], 0x8000_0001),                         // mov eax, PG | PE
        vec![0x0f, 0x22, 0xc0],                             // mov cr0, eax
        with(&[0xbe], address(BOOT_PARAMS)),                // mov esi, boot_params
        with(&[0xea], entry),                               // jmp far to the kernel,
        vec![0x10, 0],                                      // in the 64-bit code segment
    ]
    .concat()
}

fn describe_memory(params: &mut [u8], memory: u64) {
    const USABLE: u32 = 1;
    let low = memory.min(LOW_MEMORY_END);
    let ranges = [0..BASE_MEMORY_END, 1 << 20..low, 4 << 30..(4 << 30) + (memory - low)];
    let entries: Vec<_> = ranges
        .into_iter()
        .filter(|range| !range.is_empty())
        .map(|range| [range.start, range.end - range.start].map(u64::to_le_bytes).concat())
        .map(|range| [&range[..], &USABLE.to_le_bytes()].concat())
        .collect();
    put(params, E820_COUNT, &[entries.len() as u8]);
    put(params, E820_TABLE, &entries.concat());
}

/// Fills three tables, of which each leads to the next.
fn map_first_gibibyte(tables: &mut [u8]) {
    const PRESENT_AND_WRITABLE: u64 = 3;
    const HUGE: u64 = 1 << 7;
    for table in [0, PAGE] {
        let next = u64::from(address(PAGE_TABLES + table + PAGE));
        put(tables, table, &(next | PRESENT_AND_WRITABLE).to_le_bytes());
    }
    let pages = (0..512).flat_map(|index| (index << 21 | HUGE | PRESENT_AND_WRITABLE).to_le_bytes());
    put(tables, 2 * PAGE, &pages.collect::<Vec<_>>());
}

fn address(offset: usize) -> u32 {
    BASE + offset as u32
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn put(bytes: &mut [u8], offset: usize, value: &[u8]) {
    bytes[offset..][..value.len()].copy_from_slice(value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_whose_headers_are_missing_or_cut_short_is_refused() {
        let mut kernel = vec![0; 64];
        assert!(with_entry(kernel.clone(), 1 << 30).is_none());
        put(&mut kernel, 0, ELF64_MAGIC);
        assert!(with_entry(kernel.clone(), 1 << 30).is_some());
        put(&mut kernel, ELF_HEADER_COUNT, &[2]);
        assert!(with_entry(kernel, 1 << 30).is_none());
    }
}
