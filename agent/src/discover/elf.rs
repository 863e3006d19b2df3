//! The parts of an ELF file that discovery needs.
//!
//! Segments and the dynamic table come first, because the loader needs them and so they are always
//! there. Sections are used only for what has no segment: the full symbol table.

use super::source::Source;
use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use object::{
    LittleEndian as Le, Pod,
    elf::{self, Dyn64, FileHeader64, ProgramHeader64, SectionHeader64, Sym64},
    pod,
};
use std::{ffi::CStr, ops::Range};

/// A loadable segment's bytes in the file.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Their addresses.
    pub addresses: Range<u64>,
    /// The offset of the first.
    pub offset: u64,
    /// Whether they are code.
    pub executable: bool,
}

/// Where things are in a file. Addresses are the file's own, before relocation.
#[derive(Clone, Debug, Default)]
pub struct Geometry {
    /// The loadable segments.
    pub segments: Vec<Segment>,
    /// The index of the unwind tables.
    pub eh_frame_hdr: Option<Range<u64>>,
    /// The unwind tables, if a section header tells of them.
    pub eh_frame: Option<Range<u64>>,
}

impl Geometry {
    /// The segment that holds `address`.
    pub fn segment(&self, address: u64) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.addresses.contains(&address))
    }

    /// Where `address` is in the file.
    pub fn offset(&self, address: u64) -> Option<u64> {
        let segment = self.segment(address)?;
        segment.offset.checked_add(address - segment.addresses.start)
    }

    /// The address that a mapping of code at `offset` in the file begins with.
    pub fn code_address(&self, offset: u64) -> Option<u64> {
        self.segments.iter().filter(|segment| segment.executable).find_map(|segment| {
            let end =
                segment.offset.checked_add(segment.addresses.end - segment.addresses.start)?;
            // A mapping starts on a page, which may be before the segment does.
            let inside = (segment.offset & !0xfff..end).contains(&offset);
            inside
                .then(|| segment.addresses.start.wrapping_add(offset).wrapping_sub(segment.offset))
        })
    }

    /// The lowest address.
    pub fn lowest(&self) -> u64 {
        self.segments.iter().map(|segment| segment.addresses.start).min().unwrap_or(0)
    }

    /// The bytes at `addresses`, as far as their segment goes.
    pub fn read(&self, source: &Source, addresses: Range<u64>) -> Result<Vec<u8>> {
        let place = self.segment(addresses.start).zip(self.offset(addresses.start));
        let (segment, offset) = place.context("an address lies in no segment")?;
        source
            .read(offset, addresses.end.min(segment.addresses.end).saturating_sub(addresses.start))
    }

    /// The same if they are code, and else none. The kernel would put a breakpoint into data too.
    pub(super) fn read_code(&self, source: &Source, addresses: Range<u64>) -> Result<Vec<u8>> {
        let is_code = self.segment(addresses.start).is_some_and(|it| it.executable);
        if is_code { self.read(source, addresses) } else { Ok(Vec::new()) }
    }
}

/// A named function or variable, or a reference to one.
pub(super) struct Symbol<'a> {
    pub(super) name: &'a str,
    pub(super) addresses: Range<u64>,
    pub(super) defined: bool,
    pub(super) function: bool,
}

struct Symbols {
    entries: Vec<u8>,
    strings: Vec<u8>,
}

/// A file's tables.
pub(super) struct Elf {
    pub(super) geometry: Geometry,
    pub(super) soname: Option<String>,
    pub(super) needed: Vec<String>,
    tables: Vec<Symbols>,
}

fn items<T: Pod>(bytes: &[u8]) -> &[T] {
    pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(items, _)| items)
}

fn string(strings: &[u8], at: u64) -> Option<&str> {
    CStr::from_bytes_until_nul(strings.get(usize::try_from(at).ok()?..)?).ok()?.to_str().ok()
}

fn extent(start: u64, bytes: u64) -> Range<u64> {
    start..start.saturating_add(bytes)
}

impl Elf {
    /// `None` if the file is not a program for this machine.
    pub(super) fn read(source: &Source) -> Result<Option<Self>> {
        let header = source.read(0, size_of::<FileHeader64<Le>>() as u64)?;
        let header: &FileHeader64<Le> =
            pod::from_bytes(&header).map_err(|()| anyhow!("no header"))?.0;
        if header.e_ident.magic != elf::ELFMAG
            || header.e_ident.class != elf::ELFCLASS64
            || header.e_machine.get(Le) != elf::EM_X86_64
        {
            return Ok(None);
        }
        let bytes = u64::from(header.e_phnum.get(Le)) * size_of::<ProgramHeader64<Le>>() as u64;
        let mut elf =
            Self { geometry: Geometry::default(), soname: None, needed: vec![], tables: vec![] };
        let mut dynamic = None;
        for segment in items::<ProgramHeader64<Le>>(&source.read(header.e_phoff.get(Le), bytes)?) {
            let addresses = extent(segment.p_vaddr.get(Le), segment.p_filesz.get(Le));
            match segment.p_type.get(Le) {
                elf::PT_LOAD => elf.geometry.segments.push(Segment {
                    addresses,
                    offset: segment.p_offset.get(Le),
                    executable: segment.p_flags.get(Le) & elf::PF_X != 0,
                }),
                elf::PT_DYNAMIC => dynamic = Some(addresses),
                elf::PT_GNU_EH_FRAME => elf.geometry.eh_frame_hdr = Some(addresses),
                _ => {}
            }
        }
        ensure!(elf.geometry.segments.len() <= 256, "the file has more than 256 segments");
        let filled =
            elf.geometry.segments.iter().map(|it| &it.addresses).filter(|it| !it.is_empty());
        let mut neighbours = filled.sorted_by_key(|it| it.start).tuple_windows();
        ensure!(neighbours.all(|(low, high)| low.end <= high.start), "its segments overlap");
        if let Some(dynamic) = dynamic {
            elf.read_dynamic(source, dynamic).context("cannot read the dynamic table")?;
        }
        if let Err(error) = elf.read_sections(source, header) {
            tracing::debug!("going on without sections: {error:#}");
        }
        Ok(Some(elf))
    }

    fn read_dynamic(&mut self, source: &Source, dynamic: Range<u64>) -> Result<()> {
        const TABLES: [i64; 8] = [
            elf::DT_STRTAB,
            elf::DT_HASH,
            elf::DT_GNU_HASH,
            elf::DT_VERSYM,
            elf::DT_VERNEED,
            elf::DT_VERDEF,
            elf::DT_RELA,
            elf::DT_JMPREL,
        ];
        let bytes = self.geometry.read(source, dynamic)?;
        let entries =
            items::<Dyn64<Le>>(&bytes).iter().map(|it| (it.d_tag.get(Le), it.d_val.get(Le)));
        let entries: Vec<_> =
            entries.take_while(|(tag, _)| *tag != elf::DT_NULL).take(4096).collect();
        let all =
            |wanted| entries.iter().filter(move |(tag, _)| *tag == wanted).map(|(_, value)| *value);
        let one = |wanted| all(wanted).next().context("an entry is missing");
        let unmoved = |address: u64| match self.geometry.segment(address) {
            Some(_) => address,
            None => address.wrapping_sub(source.origin()),
        };

        let strings = self
            .geometry
            .read(source, extent(unmoved(one(elf::DT_STRTAB)?), one(elf::DT_STRSZ)?))?;
        let name = |at| string(&strings, at).filter(|name| name.len() < 4096).map(str::to_owned);
        self.soname = all(elf::DT_SONAME).find_map(name);
        self.needed = all(elf::DT_NEEDED).filter_map(name).collect();
        // The table states no length. It ends where the next one begins.
        let start = unmoved(one(elf::DT_SYMTAB)?);
        let end = TABLES.into_iter().flat_map(all).map(unmoved).filter(|next| *next > start).min();
        let entries = self.geometry.read(source, start..end.unwrap_or(u64::MAX))?;
        self.tables.push(Symbols { entries, strings });
        Ok(())
    }

    fn read_sections(&mut self, source: &Source, header: &FileHeader64<Le>) -> Result<()> {
        let bytes = u64::from(header.e_shnum.get(Le)) * size_of::<SectionHeader64<Le>>() as u64;
        let bytes = source.read(header.e_shoff.get(Le), bytes)?;
        let sections = items::<SectionHeader64<Le>>(&bytes);
        let contents = |index: usize| {
            let section = sections.get(index).context("a section is missing")?;
            source.read(section.sh_offset.get(Le), section.sh_size.get(Le))
        };
        let names = contents(header.e_shstrndx.get(Le).into())?;
        let is_eh_frame = |it: &&SectionHeader64<Le>| {
            string(&names, it.sh_name.get(Le).into()) == Some(".eh_frame")
        };
        let eh_frame = sections.iter().find(is_eh_frame);
        self.geometry.eh_frame = eh_frame.map(|it| extent(it.sh_addr.get(Le), it.sh_size.get(Le)));
        if let Some(index) = sections.iter().position(|it| it.sh_type.get(Le) == elf::SHT_SYMTAB) {
            let strings = contents(sections[index].sh_link.get(Le) as usize)?;
            self.tables.push(Symbols { entries: contents(index)?, strings });
        }
        Ok(())
    }

    /// The functions that it defines, with their whole names.
    pub(super) fn functions(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        self.read_symbols(|rest| string(&rest[..rest.len().min(4096)], 0))
            .filter(|it| it.defined && it.function)
            .map(|it| (it.name, it.addresses))
    }

    /// The symbols of all tables. Names are cut short: no name that matters here is long, and a
    /// C++ library has megabytes of them.
    pub(super) fn symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        const NAME_BYTES: usize = 96;
        self.read_symbols(|rest| match rest {
            [b'_', b'Z', ..] => Some("_Z"),
            _ => string(&rest[..rest.len().min(NAME_BYTES)], 0),
        })
    }

    fn read_symbols(
        &self,
        name: impl Fn(&[u8]) -> Option<&str> + Copy,
    ) -> impl Iterator<Item = Symbol<'_>> {
        self.tables.iter().flat_map(move |table| {
            items::<Sym64<Le>>(&table.entries).iter().filter_map(move |symbol| {
                let rest = table.strings.get(symbol.st_name.get(Le) as usize..)?;
                Some(Symbol {
                    name: name(rest).unwrap_or("?"),
                    addresses: extent(symbol.st_value.get(Le), symbol.st_size.get(Le)),
                    defined: symbol.st_shndx.get(Le) != elf::SHN_UNDEF,
                    function: symbol.st_type() == elf::STT_FUNC,
                })
            })
        })
    }
}
