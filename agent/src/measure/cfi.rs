//! Compiles a file's `.eh_frame` into the rules and rows that the kernel searches.

use crate::discover::{elf::Geometry, source::Source};
use anyhow::{Context, Result};
use ballast_common::{
    activity::Activity,
    unwind::{MAX_ROWS, Row, Rule},
};
use foldhash::HashMap;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry,
    LittleEndian, Operation, RegisterRule, UnwindContext, UnwindSection, UnwindTableRow, X86_64,
};
use itertools::Itertools;
use std::{ops::Range, thread};

/// More would not fit the kernel's tables.
const MAX_FUNCTIONS: usize = 1 << 19;
/// A common entry is run for each function that names it. Compilers write some 30 bytes.
const MAX_COMMON_BYTES: usize = 256;
const MAX_THREADS: usize = 4;
const FUNCTIONS_PER_THREAD: usize = 4096;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// Something that holds from an address up to the next step's.
type Steps<T> = Vec<(u64, T)>;

/// One file's table.
#[derive(Debug, Default)]
pub(crate) struct Compiled {
    pub(crate) rules: Vec<Rule>,
    /// Sorted, and the first is at address zero.
    pub(crate) rows: Vec<Row>,
}

/// The table for a file, with the `marks` on its code in order of address.
pub(crate) fn compile(
    geometry: &Geometry,
    source: &Source,
    marks: &[(Range<u64>, Activity)],
) -> Result<Compiled> {
    let rules = match locate(geometry, source)? {
        Some(range) => rules(&geometry.read(source, range.clone())?, range.start),
        None => Vec::new(),
    };
    let marks =
        marks.iter().flat_map(|(range, it)| [(range.start, *it), (range.end, Activity::USEFUL)]);
    Ok(combine(rules.into_iter().flatten(), marks, geometry.lowest()))
}

/// Where `.eh_frame` is. Without section headers its index gives the start, and it ends by itself.
fn locate(geometry: &Geometry, source: &Source) -> Result<Option<Range<u64>>> {
    let (None, Some(index)) = (&geometry.eh_frame, &geometry.eh_frame_hdr) else {
        return Ok(geometry.eh_frame.clone());
    };
    let bytes = geometry.read(source, index.clone())?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index.start);
    let header = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8);
    Ok(Some(
        header.and_then(|it| it.eh_frame_ptr().direct()).context("bad .eh_frame_hdr")?..u64::MAX,
    ))
}

/// The rules of every function. Entries that make no sense are left out, and have no rule.
fn rules(bytes: &[u8], address: u64) -> Vec<Steps<Rule>> {
    let section = EhFrame::new(bytes, LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(address);
    let (mut entries, mut functions, mut common) =
        (section.entries(&bases), Vec::new(), HashMap::default());
    while let Ok(Some(entry)) = entries.next()
        && functions.len() + common.len() < MAX_FUNCTIONS
    {
        match entry {
            CieOrFde::Cie(cie) if cie.entry_len() > MAX_COMMON_BYTES => {}
            CieOrFde::Cie(cie) => drop(common.insert(cie.offset(), cie)),
            CieOrFde::Fde(partial) => {
                let find = |_: &_, _: &_, at: gimli::EhFrameOffset| {
                    common.get(&at.0).cloned().ok_or(gimli::Error::UnsupportedOffset)
                };
                functions.extend(partial.parse(find).ok());
            }
        }
    }
    functions.sort_unstable_by_key(FrameDescriptionEntry::initial_address);

    let run = |functions: &[FrameDescriptionEntry<Bytes>]| {
        let (mut steps, mut context) = (Vec::new(), Box::new(UnwindContext::new()));
        for function in functions {
            if let Ok(mut table) = function.rows(&section, &bases, &mut context) {
                while let Ok(Some(row)) = table.next_row()
                    && steps.len() < MAX_ROWS as usize
                {
                    steps.push((
                        row.start_address(),
                        rule(row, function, &section).unwrap_or_default(),
                    ));
                }
            }
            steps.push((function.end_address(), Rule::default()));
        }
        steps
    };
    // MPICH has 20,000 functions, and an Init that is over in 30 ms.
    let share = functions.len().div_ceil(MAX_THREADS).max(FUNCTIONS_PER_THREAD);
    if functions.len() <= share {
        return vec![run(&functions)];
    }
    thread::scope(|scope| {
        let threads =
            functions.chunks(share).map(|chunk| scope.spawn(move || run(chunk))).collect_vec();
        threads.into_iter().map(crate::join).collect()
    })
}

fn rule(
    row: &UnwindTableRow<usize>,
    function: &FrameDescriptionEntry<Bytes>,
    section: &EhFrame<Bytes>,
) -> Option<Rule> {
    let only = |kind| Some(Rule { kind, ..Rule::default() });
    if function.is_signal_trampoline() {
        return only(Rule::SIGNAL);
    }
    match row.register(X86_64::RA)? {
        RegisterRule::Undefined => return only(Rule::OUTERMOST),
        RegisterRule::Offset(-8) => {}
        _ => return None,
    }
    let (kind, offset) = match *row.cfa() {
        CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => (Rule::SP, offset),
        CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => (Rule::FP, offset),
        CfaRule::RegisterAndOffset { .. } => return None,
        CfaRule::Expression(expression) => {
            let mut steps = expression.get(section).ok()?.operations(function.cie().encoding());
            let mut next = || steps.next().ok().flatten();
            match (next()?, next()?, next()) {
                (
                    Operation::RegisterOffset { register: X86_64::RBP, offset, .. },
                    Operation::Deref { .. },
                    None,
                ) => (Rule::REALIGNED, offset),
                (
                    Operation::RegisterOffset { register: X86_64::RSP, offset: 8, .. },
                    Operation::RegisterOffset { register: X86_64::RA, .. },
                    _,
                ) => (Rule::PLT, 0),
                _ => return None,
            }
        }
    };
    let fp_offset = match row.register(X86_64::RBP) {
        Some(RegisterRule::Offset(offset)) => offset.try_into().ok()?,
        _ => 0,
    };
    Some(Rule { cfa_offset: offset.try_into().ok()?, fp_offset, kind })
}

/// Lays the two lists of steps over each other. Of steps at one address, the last holds.
fn combine(
    rules: impl Iterator<Item = (u64, Rule)>,
    marks: impl Iterator<Item = (u64, Activity)>,
    lowest: u64,
) -> Compiled {
    let mut table = Compiled { rules: vec![Rule::default()], rows: Vec::new() };
    let mut numbers = HashMap::from_iter([(Rule::default(), 0)]);
    let mut now = Row { address: 0, rule: 0, activity: Activity::USEFUL };
    table.rows.push(now);
    let rules = rules.map(|(address, rule)| (address, Ok(rule)));
    let marks = marks.map(|(address, activity)| (address, Err(activity)));
    for (address, change) in rules.merge_by(marks, |a, b| a.0 <= b.0) {
        let Ok(address) = u32::try_from(address.saturating_sub(lowest)) else { break };
        // Ranges that overlap are cut short, so that the rows stay sorted.
        now.address = now.address.max(address);
        match change {
            Ok(rule) => {
                now.rule = *numbers.entry(rule).or_insert_with(|| {
                    u16::try_from(table.rules.len())
                        .inspect(|_| table.rules.push(rule))
                        .unwrap_or(0)
                });
            }
            Err(activity) => now.activity = activity,
        }
        table.rows.pop_if(|last| last.address == now.address);
        if table
            .rows
            .last()
            .is_none_or(|last| (last.rule, last.activity) != (now.rule, now.activity))
        {
            table.rows.push(now);
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::discover::{image::Image, names::Functions};

    #[test]
    fn marks_split_rows_and_cover_code_without_rules() {
        let rule = Rule { cfa_offset: 8, fp_offset: 0, kind: Rule::SP };
        let rules = vec![(110, rule), (120, Rule::default()), (120, rule), (130, Rule::default())];
        let marks = vec![(120, Activity::INIT), (140, Activity::USEFUL)];
        let table = combine(rules.into_iter(), marks.into_iter(), 100);
        let rows: Vec<_> =
            table.rows.iter().map(|row| (row.address, row.rule, row.activity.0)).collect();
        assert_eq!(
            rows,
            [
                (0, 0, 0),
                (10, 1, 0),
                (20, 1, Activity::INIT.0),
                (30, 0, Activity::INIT.0),
                (40, 0, 0)
            ]
        );
        assert_eq!(table.rules, [Rule::default(), rule]);
    }

    #[test]
    fn a_real_program_gives_the_same_table_with_or_without_section_headers() {
        let source = Source::whole(std::fs::File::open("/bin/sh").unwrap());
        let mut geometry = Image::read(&source, &Functions::default()).unwrap().geometry;
        let table = compile(&geometry, &source, &[]).unwrap();
        for kind in [Rule::SP, Rule::OUTERMOST] {
            assert!(table.rules.iter().any(|rule| rule.kind == kind), "no rule of kind {kind}");
        }
        assert!(table.rows.len() > 1000 && table.rows.is_sorted_by_key(|row| row.address));
        geometry.eh_frame = None;
        assert_eq!(compile(&geometry, &source, &[]).unwrap().rows, table.rows);
    }
}
