//! Finds a module's functions in one file, and where their probes go.
//!
//! These may be anybody's, with data among their instructions, where a breakpoint would do harm. So
//! only code that is reached from the entry is decoded.

use super::{
    code::{Code, add_sites, can_be_probed, decode, entry_site},
    elf::Elf,
    image::Image,
    meanings,
    selection::Definition,
    source::Source,
};
use anyhow::{Context, Result, ensure};
use ballast_common::layer::{Layer, Meaning};
use iced_x86::{FlowControl, Mnemonic};
use itertools::Itertools;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, hash_map::Entry},
    rc::Rc,
};
use wildmatch::WildMatch;

/// PnetCDF has about a thousand.
pub const MAX_FUNCTIONS: usize = 4096;
/// Instructions that are followed from one entry, and from all entries of a file.
const MAX_INSTRUCTIONS: usize = 100_000;
const MAX_ALL_INSTRUCTIONS: usize = 1 << 24;
/// Pairs of characters that matching a module's patterns against one file's symbols may compare.
const MAX_COMPARISONS: usize = 1 << 33;

/// One function that can be probed. Addresses are the file's own.
#[derive(Debug)]
pub struct Call {
    /// Its name.
    pub name: String,
    /// Its category.
    pub category: String,
    /// What it does.
    pub meaning: Meaning,
    /// Where its entry probe goes.
    pub entry: u64,
}

/// What one file holds of one module.
#[derive(Debug, Default)]
pub struct Calls {
    /// The functions.
    pub functions: Vec<Call>,
    /// Their `ret` instructions.
    pub exits: BTreeSet<u64>,
    /// The patterns of a user's module that matched.
    pub matched: HashSet<String>,
    /// The functions that cannot take a probe.
    pub refused: Vec<String>,
}

/// Where the code from one entry leads.
#[derive(Debug, Default, PartialEq, Eq)]
struct Reach {
    returns: Vec<u64>,
    targets: BTreeSet<u64>,
    jumps_out: bool,
    instructions: usize,
}

/// The code of a function from some offset on.
#[derive(Default)]
struct Rest(Rc<[u8]>, usize);

impl Rest {
    fn bytes(&self) -> &[u8] {
        self.0.get(self.1..).unwrap_or_default()
    }
}

/// A user's patterns for symbols, each with the part before its first wildcard and its category.
struct Patterns<'a> {
    /// The longest says the most, and comes last.
    all: Vec<(WildMatch, [&'a str; 3])>,
    comparisons: usize,
}

impl<'a> Patterns<'a> {
    fn of(definition: Option<&'a Definition>) -> Self {
        let all =
            definition.into_iter().flat_map(Definition::patterns).sorted_by_key(|it| it.0.len());
        let all = all.map(|(text, category)| {
            let start = &text[..text.find(['*', '?']).unwrap_or(text.len())];
            (WildMatch::new(text), [text, start, category])
        });
        Self { all: all.collect(), comparisons: 0 }
    }

    /// The category of `symbol`, if it has one. The patterns that match it are added to `matched`.
    fn category(&mut self, symbol: &str, matched: &mut HashSet<String>) -> Result<Option<&'a str>> {
        let mut found = None;
        for (pattern, [text, start, category]) in &self.all {
            let may_match = symbol.starts_with(start) && !symbol.contains('.');
            self.comparisons += if may_match { text.len() * symbol.len() } else { start.len() };
            ensure!(
                self.comparisons <= MAX_COMPARISONS,
                "its symbols take too long to match: use fewer patterns that begin with `*`"
            );
            if may_match && pattern.matches(symbol) {
                matched.insert((*text).to_owned());
                found = Some(*category);
            }
        }
        Ok(found)
    }
}

/// Follows every direct branch. `rest` gives the bytes from an address to the end of its function.
fn reach(start: u64, mut rest: impl FnMut(u64) -> Result<Rest>) -> Result<Reach> {
    let (mut found, mut seen, mut wanted) =
        (Reach::default(), foldhash::HashSet::default(), vec![start]);
    while let Some(address) = wanted.pop() {
        let rest = rest(address)?;
        let bytes = rest.bytes();
        found.jumps_out |= bytes.is_empty() || seen.len() > MAX_INSTRUCTIONS;
        for it in decode(bytes, address) {
            if seen.len() > MAX_INSTRUCTIONS || !seen.insert(it.ip()) {
                break;
            }
            let flow = it.flow_control();
            match flow {
                FlowControl::Return if can_be_probed(&it) => found.returns.push(it.ip()),
                FlowControl::Return | FlowControl::IndirectBranch => found.jumps_out = true,
                FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                    wanted.extend(
                        Some(it.near_branch_target()).filter(|it| found.targets.insert(*it)),
                    );
                }
                _ => {}
            }
            if matches!(
                flow,
                FlowControl::Return
                    | FlowControl::IndirectBranch
                    | FlowControl::UnconditionalBranch
                    | FlowControl::Exception
            ) {
                break;
            }
        }
    }
    Ok(Reach { instructions: seen.len(), ..found })
}

/// How the MPI in this file has its datatypes. Open MPI's layout is checked against two that are known.
fn datatypes(elf: &Elf, source: &Source) -> u16 {
    let size = |name| {
        let start = elf.symbols().find(|it| it.defined && it.name == name)?.addresses.start;
        let field = start.checked_add(Meaning::SIZE_OFFSET)?
            ..start.checked_add(Meaning::SIZE_OFFSET + 8)?;
        Some(u64::from_le_bytes(elf.geometry.read(source, field).ok()?.try_into().ok()?))
    };
    match ["ompi_mpi_double", "ompi_mpi_short"].map(size) {
        [Some(8), Some(2)] => Meaning::OPEN_MPI,
        _ if elf.symbols().any(|it| it.name.starts_with("MPIR_")) => Meaning::MPICH,
        _ => 0,
    }
}

/// The functions of a built-in `layer`, or those that `definition` names.
pub fn find(
    image: &Image,
    source: &Source,
    layer: Layer,
    definition: Option<&Definition>,
) -> Result<Calls> {
    let (elf, mut calls) = (Elf::read(source)?.context("it is no program")?, Calls::default());
    let mut patterns = Patterns::of(definition);
    let datatypes = if layer == Layer::MPI_IO { datatypes(&elf, source) } else { 0 };
    let mut chosen = BTreeMap::new();
    for (symbol, addresses) in elf.functions() {
        let own = patterns.category(symbol, &mut calls.matched)?;
        let own = own.map(|category| (symbol, category, Meaning { layer, ..Meaning::default() }));
        let built_in =
            || meanings::of(layer, symbol).map(|(name, it)| (name, meanings::category(it), it));
        let Some((name, category, meaning)) = own.or_else(built_in) else { continue };
        if !meaning.has(Meaning::TELLS_SIZE) || datatypes == Meaning::MPICH {
            let meaning = Meaning { flags: meaning.flags | datatypes, ..meaning };
            chosen.entry(addresses.start).or_insert((addresses.end, name, category, meaning));
        }
        ensure!(chosen.len() <= MAX_FUNCTIONS, "it matches more than {MAX_FUNCTIONS} functions");
    }

    let edges = chosen.iter().flat_map(|(start, it)| [*start, it.0]);
    let (code, mut read) = (Code::with_edges(image, source, edges)?, HashMap::new());
    let mut rest = |address: u64| {
        let Some(start) = code.start_before(address) else { return Ok(Rest::default()) };
        let bytes = match read.entry(start) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(code.bytes(start)?.into()),
        };
        Ok(Rest(Rc::clone(bytes), usize::try_from(address - start)?))
    };
    let mut instructions = 0;
    for (start, (_, name, category, mut meaning)) in chosen {
        let (own, found) = (rest(start)?, reach(start, &mut rest)?);
        instructions += found.instructions;
        ensure!(
            instructions <= MAX_ALL_INSTRUCTIONS,
            "its functions lead to more than {MAX_ALL_INSTRUCTIONS} instructions"
        );
        let first = decode(own.bytes(), start).find(|it| it.mnemonic() != Mnemonic::Endbr64);
        // Any later, the arguments may have been overwritten.
        let entry = match definition {
            Some(_) => entry_site(own.bytes(), start),
            None => first.filter(can_be_probed).map(|it| it.ip()),
        };
        // A loop through the entry probe would pass for further calls.
        let is_sound = |entry: &u64| {
            found.targets.range(start..=*entry).next().is_none() && !found.returns.contains(entry)
        };
        let Some(entry) = entry.filter(is_sound) else {
            calls.refused.push(name.into());
            continue;
        };
        meaning.flags |= if found.jumps_out { Meaning::JUMPS_OUT } else { 0 };
        add_sites(&mut calls.exits, found.returns)?;
        calls.functions.push(Call { name: name.into(), category: category.into(), meaning, entry });
    }
    Ok(calls)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reached(code: &[u8]) -> Reach {
        reach(0, |address| Ok(Rest(code.into(), usize::try_from(address)?))).unwrap()
    }

    #[test]
    fn data_among_the_instructions_is_never_taken_for_a_return() {
        // je +1; ret; jmp +2; two bytes of data that look like returns; ret
        let found = reached(&[0x74, 0x01, 0xc3, 0xeb, 0x02, 0xc3, 0xc3, 0xc3]);
        assert_eq!((found.returns, found.jumps_out), (vec![2, 7], false));
        // jmp rax
        assert_eq!(
            reached(&[0xff, 0xe0, 0xc3]),
            Reach { jumps_out: true, instructions: 1, ..Reach::default() }
        );
    }
}
