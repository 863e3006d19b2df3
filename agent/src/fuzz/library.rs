//! Builds small ELF libraries that have each table which discovery reads, and nothing else.

use object::elf;

const HEADERS_BYTES: usize = 64 + 3 * 56;
/// Where the code is, in the file and above the base address.
pub(super) const CODE_AT: u64 = 256;
/// Call frame instructions: the frame's address is `rsp + 8`, and the return address is below it.
pub(super) const ON_ENTRY: [u8; 5] = [0x0c, 7, 8, 0x90, 1];

/// A function: its name, its code, and its call frame instructions.
pub(super) type Function = (String, Vec<u8>, Vec<u8>);

/// A file that is being written.
struct Bytes(Vec<u8>);

impl Bytes {
    /// Appends each of `values` in as many bytes as `widths` says.
    fn put<const N: usize>(&mut self, widths: [usize; N], values: [u64; N]) {
        for (width, value) in widths.into_iter().zip(values) {
            self.0.extend(&value.to_le_bytes()[..width]);
        }
    }

    /// The next offset that is a multiple of eight.
    fn align(&mut self) -> u64 {
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self.end()
    }

    fn end(&self) -> u64 {
        self.0.len() as u64
    }

    /// Appends `data`, and gives its offset and length.
    fn table(&mut self, data: &[u8]) -> [u64; 2] {
        let at = self.align();
        self.0.extend(data);
        [at, data.len() as u64]
    }

    /// `.eh_frame`, with one common entry, and then its index.
    fn unwind_tables(&mut self, functions: &[(u64, &Function)], common: &[u8]) -> [[u64; 2]; 2] {
        // Version 1, "zR", the two alignments, the return address's column, and relative addresses.
        let entry = [&[0, 0, 0, 0, 1, b'z', b'R', 0, 1, 0x78, 16, 1, 0x1b], common].concat();
        let (frames, mut places) = (self.align(), Vec::new());
        self.put([4], [entry.len() as u64]);
        self.0.extend(entry);
        for (start, (_, code, rules)) in functions {
            let at = self.end();
            places.push([*start, at]);
            let (length, start) = (13 + rules.len() as u64, start.wrapping_sub(at + 8));
            self.put([4, 4, 4, 4, 1], [length, at + 4 - frames, start, code.len() as u64, 0]);
            self.0.extend(rules);
        }
        self.put([4], [0]);
        let index = self.table(&[1, 0x1b, 0x03, 0x3b])[0];
        self.put([4, 4], [frames.wrapping_sub(index + 4), places.len() as u64]);
        for place in places {
            self.put([4, 4], place.map(|it| it.wrapping_sub(index)));
        }
        [[frames, index - frames], [index, self.end() - index]]
    }
}

/// The library of `functions`, whose addresses start at `base`, and whose call frame instructions
/// follow the `common` ones. A name that starts with `ompi_mpi_` is a variable's.
pub(super) fn library(base: u64, functions: &[Function], common: &[u8]) -> Vec<u8> {
    let address = |offset: u64| base.wrapping_add(offset);
    let mut file = Bytes(vec![0; usize::try_from(CODE_AT).unwrap()]);
    let placed: Vec<_> = functions.iter().map(|it| (file.table(&it.1)[0], it)).collect();
    let (mut symbols, mut names) = (Bytes(vec![0; 24]), Bytes(b"\0.eh_frame\0libx.so\0".into()));
    for (start, (name, code, _)) in &placed {
        let kind = if name.starts_with("ompi_mpi_") { elf::STT_OBJECT } else { elf::STT_FUNC };
        let size = code.len() as u64;
        symbols.put([4, 2, 2, 8, 8], [names.end(), kind.into(), 1, address(*start), size]);
        names.0.extend(name.bytes().chain([0]));
    }
    let (symbols, names) = (file.table(&symbols.0), file.table(&names.0));
    let [frames, index] = file.unwind_tables(&placed, common);
    let dynamic = [file.align(), 5 * 16];
    for (tag, value) in [
        (elf::DT_SYMTAB, address(symbols[0])),
        (elf::DT_STRTAB, address(names[0])),
        (elf::DT_STRSZ, names[1]),
        (elf::DT_SONAME, 11),
        (elf::DT_NULL, 0),
    ] {
        file.put([8, 8], [tag.cast_unsigned(), value]);
    }
    let sections = file.end();
    for (name, kind, [at, size]) in
        [(0, elf::SHT_STRTAB, names), (1, elf::SHT_PROGBITS, frames), (0, elf::SHT_SYMTAB, symbols)]
    {
        file.put(
            [4, 4, 8, 8, 8, 8, 8, 8, 8],
            [name, kind.into(), 0, address(at), at, size, 0, 0, 0],
        );
    }

    let mut head = Bytes(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".into());
    head.put([2, 2, 4, 8, 8, 8], [elf::ET_DYN.into(), elf::EM_X86_64.into(), 1, 0, 64, sections]);
    head.put([4, 2, 2, 2, 2, 2, 2], [0, 64, 56, 3, 64, 3, 0]);
    for (kind, [at, size]) in
        [(elf::PT_LOAD, [0, file.end()]), (elf::PT_DYNAMIC, dynamic), (elf::PT_GNU_EH_FRAME, index)]
    {
        let flags = elf::PF_X.into();
        head.put([4, 4, 8, 8, 8, 8, 8, 8], [kind.into(), flags, at, address(at), 0, size, size, 8]);
    }
    file.0[..HEADERS_BYTES].copy_from_slice(&head.0);
    file.0
}
