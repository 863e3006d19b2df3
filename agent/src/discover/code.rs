//! Reads the machine code of MPI's entry points: where they return, where they jump to instead,
//! and where a probe can safely go. Of an OpenMP runtime, it reads which code waits.

use super::{
    image::{Image, Kind, Purpose, Runtime},
    source::Source,
};
use anyhow::{Result, ensure};
use ballast_common::activity::Activity;
use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};
use iced_x86::{Decoder, EncodingKind, FlowControl, Instruction, Mnemonic, Register};
use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// No entry point is longer, nor made of more parts.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// Real MPIs need a few MiB read. Each read counts for at least a page.
const MAX_BYTES_READ: u64 = 128 << 20;
/// Functions in one file, named or not.
const MAX_STARTS: usize = 1 << 22;
/// Returns, jumps to other functions, and calls through pointers, in all the code that is read.
const MAX_EXITS: usize = 1 << 18;
/// Probes of one kind in one file.
const MAX_PROBES: usize = 1 << 15;
const MAX_PARTS: usize = 32;
const MAX_INSTRUCTION_BYTES: u64 = 15;

/// The code of one image.
pub struct Code<'a> {
    image: &'a Image,
    source: &'a Source,
    /// Where functions begin, named or not.
    starts: Vec<u64>,
    bytes_read: Cell<u64>,
    exits_found: Cell<usize>,
}

/// What one stretch of code does.
#[derive(Debug, Default, PartialEq, Eq)]
struct Exits {
    returns: Vec<u64>,
    /// Targets of direct jumps that lie outside it.
    jumps: Vec<u64>,
}

/// Addresses to probe for `--exact`.
#[derive(Debug, Default)]
pub struct CallSites {
    /// One in each timed entry point.
    pub entries: BTreeSet<u64>,
    /// Their `ret` instructions.
    pub exits: BTreeSet<u64>,
}

/// Adds `more` to the places that are to be probed, if they are still few enough.
pub(super) fn add_sites(sites: &mut BTreeSet<u64>, more: Vec<u64>) -> Result<()> {
    sites.extend(more);
    ensure!(sites.len() <= MAX_PROBES, "its functions would need more than {MAX_PROBES} probes");
    Ok(())
}

/// Stops at a breakpoint: in a process's memory, one hides where the next instruction begins.
pub(super) fn decode(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, bytes, address, 0)
        .into_iter()
        .take_while(|it| !it.is_invalid() && it.mnemonic() != Mnemonic::Int3)
}

/// The kernel emulates or steps a probed instruction. It takes some vector instructions for
/// branches with the same opcode (arch/x86/kernel/uprobes.c, `branch_setup_xol_ops`), and refuses
/// locked ones and those with one of the old segment prefixes, which pad code (`is_prefix_bad`).
pub(super) fn can_be_probed(instruction: &Instruction) -> bool {
    instruction.encoding() == EncodingKind::Legacy
        && !instruction.has_lock_prefix()
        && matches!(instruction.segment_prefix(), Register::None | Register::FS | Register::GS)
        && !matches!(instruction.mnemonic(), Mnemonic::Endbr64 | Mnemonic::Hlt | Mnemonic::Ud2)
}

/// The best place for an entry probe, before anything moves the stack pointer or branches.
/// A `push` is emulated, which costs a quarter of a step.
pub(super) fn entry_site(bytes: &[u8], address: u64) -> Option<u64> {
    let mut first = None;
    for instruction in decode(bytes, address) {
        if instruction.mnemonic() == Mnemonic::Push && can_be_probed(&instruction) {
            return Some(instruction.ip());
        }
        first = first.or(can_be_probed(&instruction).then(|| instruction.ip()));
        if instruction.flow_control() != FlowControl::Next
            || instruction.is_stack_instruction()
            || instruction.op0_register() == Register::RSP
        {
            break;
        }
    }
    first
}

fn exits(bytes: &[u8], address: u64) -> Exits {
    let inside = address..address.saturating_add(bytes.len() as u64);
    let mut exits = Exits::default();
    let first = decode(bytes, address).find(|it| it.mnemonic() != Mnemonic::Endbr64);
    if first.is_some_and(|it| it.flow_control() == FlowControl::IndirectBranch) {
        // A stub in the PLT. What follows it belongs to other functions.
        return exits;
    }
    for instruction in decode(bytes, address) {
        match instruction.flow_control() {
            FlowControl::Return if can_be_probed(&instruction) => {
                exits.returns.push(instruction.ip());
            }
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
                if !inside.contains(&instruction.near_branch_target()) =>
            {
                exits.jumps.push(instruction.near_branch_target());
            }
            _ => {}
        }
    }
    exits
}

impl<'a> Code<'a> {
    /// Prepares to read `image`'s code.
    pub fn new(image: &'a Image, source: &'a Source) -> Result<Self> {
        Self::with_edges(image, source, [])
    }

    /// The same, where more addresses are known at which functions begin or end.
    pub(super) fn with_edges(
        image: &'a Image,
        source: &'a Source,
        edges: impl IntoIterator<Item = u64>,
    ) -> Result<Self> {
        let mut starts: Vec<u64> = image.functions.keys().copied().chain(edges).collect();
        let is_read = !starts.is_empty() || matches!(image.runtime, Runtime::OpenMp(_));
        if let Some(range) = image.geometry.eh_frame_hdr.clone().filter(|_| is_read) {
            let bases = BaseAddresses::default().set_eh_frame_hdr(range.start);
            let bytes = image.geometry.read(source, range)?;
            let header = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8)?;
            if let Some(table) = header.table() {
                let mut entries = table.iter(&bases);
                while let Some((start, _)) = entries.next()? {
                    starts.push(start.direct()?);
                    ensure!(starts.len() <= MAX_STARTS, "it has more than {MAX_STARTS} functions");
                }
            }
        }
        starts.sort_unstable();
        starts.dedup();
        Ok(Self { image, source, starts, bytes_read: Cell::new(0), exits_found: Cell::new(0) })
    }

    /// Where the function that holds `address` begins.
    pub(super) fn start_before(&self, address: u64) -> Option<u64> {
        self.starts[..self.starts.partition_point(|start| *start <= address)].last().copied()
    }

    /// The function that begins at `start`, if one does.
    fn extent(&self, start: u64) -> Option<Range<u64>> {
        self.starts.binary_search(&start).ok()?;
        let stated = self.image.functions.get(&start).map(|it| it.end).filter(|end| *end > start);
        let next =
            || self.starts.get(self.starts.partition_point(|other| *other <= start)).copied();
        Some(start..stated.or_else(next)?.min(start.saturating_add(MAX_FUNCTION_BYTES)))
    }

    /// The code of the function that begins at `start`.
    pub(super) fn bytes(&self, start: u64) -> Result<Vec<u8>> {
        let Some(range) = self.extent(start) else { return Ok(Vec::new()) };
        self.bytes_read.update(|read| read + (range.end - range.start).max(4096));
        ensure!(self.bytes_read.get() <= MAX_BYTES_READ, "its entry points hold too much code");
        self.image.geometry.read_code(self.source, range)
    }

    fn count_exits(&self, more: usize) -> Result<()> {
        self.exits_found.update(|found| found + more);
        ensure!(
            self.exits_found.get() <= MAX_EXITS,
            "its functions have more than {MAX_EXITS} exits"
        );
        Ok(())
    }

    /// The entry point at `entry`, then the functions of MPI's that it ends in by direct jumps.
    fn parts(&self, entry: u64) -> Result<Vec<(u64, Exits)>> {
        let (mut parts, mut wanted) = (Vec::<(u64, Exits)>::new(), vec![entry]);
        let mut seen = BTreeSet::from([entry]);
        while let Some(start) = wanted.pop().filter(|_| parts.len() < MAX_PARTS) {
            let purpose = self.image.functions.get(&start).map(|function| function.purpose);
            // An unnamed function is trusted only in MPI's own library.
            let ours = purpose.map_or(self.image.kind == Kind::Mpi, |it| it != Purpose::Foreign);
            if ours {
                let found = exits(&self.bytes(start)?, start);
                self.count_exits(found.returns.len() + found.jumps.len())?;
                wanted.extend(found.jumps.iter().filter(|target| seen.insert(**target)));
                if found != Exits::default() || start == entry {
                    parts.push((start, found));
                }
            }
        }
        Ok(parts)
    }

    fn entries(&self, wanted: impl Fn(Activity) -> bool) -> impl Iterator<Item = u64> {
        self.image.entries().filter(move |(_, activity)| wanted(*activity)).map(|(start, _)| start)
    }

    /// Where Init returns. A function that Init jumps to may serve others too, so it counts only
    /// if Init has no `ret` of its own.
    pub fn init_exits(&self) -> Result<BTreeSet<u64>> {
        let mut all = BTreeSet::new();
        for entry in self.entries(|activity| activity == Activity::INIT) {
            let returns = self.parts(entry)?.into_iter().map(|(_, exits)| exits.returns);
            add_sites(&mut all, returns.into_iter().find(|it| !it.is_empty()).unwrap_or_default())?;
        }
        Ok(all)
    }

    /// Where to probe the entry points that are `wanted`.
    pub fn entry_sites(&self, wanted: impl Fn(Activity) -> bool) -> Result<BTreeSet<u64>> {
        let site = |start| self.bytes(start).map(|bytes| entry_site(&bytes, start)).transpose();
        self.entries(wanted).filter_map(site).collect()
    }

    /// Where to probe every timed call.
    pub fn call_sites(&self) -> Result<CallSites> {
        let mut sites =
            CallSites { entries: self.entry_sites(Activity::is_mpi)?, exits: BTreeSet::new() };
        for entry in self.entries(Activity::is_mpi) {
            for (_, exits) in self.parts(entry)? {
                add_sites(&mut sites.exits, exits.returns)?;
            }
        }
        Ok(sites)
    }

    /// Whether the instruction at `address` can take a probe.
    pub fn can_probe(&self, address: u64) -> bool {
        let bytes = self
            .image
            .geometry
            .read_code(self.source, address..address.saturating_add(MAX_INSTRUCTION_BYTES));
        bytes.is_ok_and(|bytes| decode(&bytes, address).next().is_some_and(|it| can_be_probed(&it)))
    }

    /// What the file's code is for, in order of address, where that is not the application's work.
    pub fn marks(&self) -> Result<Vec<(Range<u64>, Activity)>> {
        let mut marks = match &self.image.runtime {
            _ if self.image.kind == Kind::Component => {
                return Ok(vec![(0..u64::MAX, Activity::INTERNAL)]);
            }
            Runtime::None => Vec::new(),
            Runtime::OpenMp(queries) => self.open_mp_ranges(|start| queries.contains(&start))?,
            Runtime::Gpu(code) => code.iter().map(|it| (it.clone(), Activity::OFFLOAD)).collect(),
        };
        marks.extend(self.mpi_ranges()?);
        marks.sort_by_key(|(range, _)| range.start);
        Ok(marks)
    }

    /// Distributions strip the names of a runtime's inner functions. But one that waits spins on
    /// `pause` first, and the application's code is reached only by calls through pointers.
    fn open_mp_ranges(
        &self,
        is_query: impl Fn(u64) -> bool,
    ) -> Result<Vec<(Range<u64>, Activity)>> {
        let mut marks = Vec::new();
        for &start in &self.starts {
            let bytes = self.bytes(start)?;
            let (mut activity, mut calls) = (Activity::OMP_WORKING, Vec::new());
            for it in decode(&bytes, start) {
                if it.mnemonic() == Mnemonic::Pause {
                    activity = Activity::OMP_WAITING;
                } else if it.is_call_near_indirect() && !it.is_ip_rel_memory_operand() {
                    // A caller's frame is looked up by its call's last byte, where no thread can stand.
                    calls.push(it.next_ip() - 1..it.next_ip());
                }
            }
            self.count_exits(calls.len())?;
            if is_query(start) {
                (activity, calls) = (Activity::OMP_QUERY, Vec::new());
            }
            let mut from = start;
            for call in calls {
                marks.push((std::mem::replace(&mut from, call.end)..call.start, activity));
                marks.push((call, Activity::OMP_INVOKE));
            }
            marks.push((from..start + bytes.len() as u64, activity));
        }
        Ok(marks)
    }

    /// MPI's code, in order of address. An entry point that ends in a jump leaves no frame, so what
    /// it jumps to takes its name, unless other entry points jump there too.
    fn mpi_ranges(&self) -> Result<Vec<(Range<u64>, Activity)>> {
        let mut marks = BTreeMap::new();
        for (entry, activity) in self.image.entries() {
            for (start, _) in self.parts(entry)? {
                let mark = marks.entry(start).or_insert(activity);
                if *mark != activity {
                    *mark = Activity::INTERNAL;
                }
            }
        }
        for (&start, function) in &self.image.functions {
            if let Purpose::Entry(activity) | Purpose::Internal(activity) = function.purpose {
                marks.insert(start, activity);
            }
        }
        Ok(marks.into_iter().filter_map(|(start, it)| Some((self.extent(start)?, it))).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    const VZEROUPPER: [u8; 3] = [0xc5, 0xf8, 0x77];
    const XOR_EAX: [u8; 2] = [0x31, 0xc0];
    const SUB_RSP: [u8; 4] = [0x48, 0x83, 0xec, 0x08];
    const PUSH_RBP: [u8; 1] = [0x55];
    const RET: [u8; 1] = [0xc3];

    #[test]
    fn an_entry_probe_prefers_a_push_and_comes_before_the_stack_moves() {
        let site = |code: &[&[u8]]| entry_site(&code.concat(), 100);
        assert_eq!(site(&[&ENDBR64, &XOR_EAX, &PUSH_RBP]), Some(106));
        assert_eq!(site(&[&ENDBR64, &SUB_RSP, &PUSH_RBP]), Some(104));
        assert_eq!(site(&[&VZEROUPPER, &XOR_EAX, &RET, &PUSH_RBP]), Some(103));
    }

    #[test]
    fn an_instruction_that_is_padded_with_a_prefix_gets_no_probe() {
        const CS: [u8; 1] = [0x2e];
        let code = [&CS[..], &XOR_EAX, &XOR_EAX, &CS, &PUSH_RBP, &CS, &RET].concat();
        assert_eq!((entry_site(&code, 100), exits(&code, 100)), (Some(103), Exits::default()));
    }

    #[test]
    fn returns_and_jumps_out_are_exits() {
        let code = [[0x74, 0x01].as_slice(), &RET, &[0xe9, 0x10, 0, 0, 0]].concat();
        assert_eq!(exits(&code, 100), Exits { returns: vec![102], jumps: vec![124] });
        let stub = [[0xff, 0x25, 0, 0, 0, 0].as_slice(), &RET].concat();
        assert_eq!(exits(&stub, 100), Exits::default());
    }
}
