//! Finds a module's functions in one file, and where their probes go.
//!
//! These may be anybody's, with data among their instructions, where a breakpoint would do harm. So
//! only code that is reached from the entry is decoded.

use super::{
    code::{Code, can_be_probed, decode, entry_site},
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
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, hash_map::Entry};
use wildmatch::WildMatch;

/// PnetCDF has about a thousand.
pub const MAX_FUNCTIONS: usize = 4096;
const MAX_INSTRUCTIONS: usize = 100_000;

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
}

/// Follows every direct branch. `rest` gives the bytes from an address to the end of its function.
fn reach(start: u64, mut rest: impl FnMut(u64) -> Result<Vec<u8>>) -> Result<Reach> {
    let (mut found, mut seen, mut wanted) = (Reach::default(), HashSet::new(), vec![start]);
    while let Some(address) = wanted.pop() {
        let bytes = rest(address)?;
        found.jumps_out |= bytes.is_empty() || seen.len() > MAX_INSTRUCTIONS;
        for it in decode(&bytes, address) {
            if seen.len() > MAX_INSTRUCTIONS || !seen.insert(it.ip()) {
                break;
            }
            let flow = it.flow_control();
            match flow {
                FlowControl::Return => found.returns.push(it.ip()),
                FlowControl::IndirectBranch => found.jumps_out = true,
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
    Ok(found)
}

/// How the MPI in this file has its datatypes. Open MPI's layout is checked against two that are known.
fn datatypes(elf: &Elf, source: &Source) -> u16 {
    let size = |name| {
        let at = elf.symbols().find(|it| it.defined && it.name == name)?.addresses.start
            + Meaning::SIZE_OFFSET;
        Some(u64::from_le_bytes(elf.geometry.read(source, at..at + 8).ok()?.try_into().ok()?))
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
    // The longest pattern says the most, and gives the category.
    let patterns =
        definition.into_iter().flat_map(Definition::patterns).sorted_by_key(|it| it.0.len());
    let patterns =
        patterns.map(|(text, category)| (WildMatch::new(text), text, category)).collect_vec();
    let datatypes = if layer == Layer::MPI_IO { datatypes(&elf, source) } else { 0 };
    let mut chosen = BTreeMap::new();
    for (symbol, addresses) in elf.functions() {
        let matching = patterns.iter().filter(|it| it.0.matches(symbol) && !symbol.contains('.'));
        let matching = matching.inspect(|it| calls.matched.extend([it.1.to_owned()])).last();
        let own = matching.map(|it| (symbol, it.2, Meaning { layer, ..Meaning::default() }));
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
        let Some(start) = code.start_before(address) else { return Ok(Vec::new()) };
        let bytes = match read.entry(start) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(code.bytes(start)?),
        };
        Ok(bytes.get(usize::try_from(address - start)?..).unwrap_or_default().to_vec())
    };
    for (start, (_, name, category, mut meaning)) in chosen {
        let (bytes, found) = (rest(start)?, reach(start, &mut rest)?);
        let first = decode(&bytes, start).find(|it| it.mnemonic() != Mnemonic::Endbr64);
        // Any later, the arguments may have been overwritten.
        let entry = match definition {
            Some(_) => entry_site(&bytes, start),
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
        calls.exits.extend(found.returns);
        calls.functions.push(Call { name: name.into(), category: category.into(), meaning, entry });
    }
    Ok(calls)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reached(code: &[u8]) -> Reach {
        reach(0, |address| Ok(code.get(usize::try_from(address)?..).unwrap_or_default().to_vec()))
            .unwrap()
    }

    #[test]
    fn data_among_the_instructions_is_never_taken_for_a_return() {
        // je +1; ret; jmp +2; two bytes of data that look like returns; ret
        let found = reached(&[0x74, 0x01, 0xc3, 0xeb, 0x02, 0xc3, 0xc3, 0xc3]);
        assert_eq!((found.returns, found.jumps_out), (vec![2, 7], false));
        // jmp rax
        assert_eq!(reached(&[0xff, 0xe0, 0xc3]), Reach { jumps_out: true, ..Reach::default() });
    }
}
