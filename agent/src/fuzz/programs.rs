//! ELF files, their machine code and their unwind tables, through all that the agent does with one.

use super::{
    cases, damage, file_with,
    library::{CODE_AT, Function, ON_ENTRY, library},
};
use crate::{
    discover::{
        calls::{self, Calls},
        code::Code,
        image::Image,
        names::Functions,
        selection::Definition,
        source::Source,
    },
    measure::cfi::{Compiled, compile},
};
use anyhow::Result;
use ballast_common::{
    layer::Layer,
    unwind::{Frame, MAX_FRAMES, Registers, Rule, Walk},
};
use proptest::{collection::vec, prelude::*, sample::select};
use std::collections::BTreeSet;

const NAMES: [&str; 14] = [
    "PMPI_Init",
    "PMPI_Send",
    "mpi_send_",
    "PMPI_Finalize",
    "PMPI_File_open",
    "PMPI_Send.cold",
    "MPIR_Wait",
    "ompi_mpi_double",
    "GOMP_barrier",
    "omp_get_thread_num",
    "cuInit",
    "mca_pml_x_component",
    "H5Fcreate",
    "solve",
];
const RET: u8 = 0xc3;
/// `call rax`
const CALL: [u8; 2] = [0xff, 0xd0];

/// Pushes, returns, `endbr64`, `pause`, calls and jumps through registers, near jumps, and any byte.
fn code() -> impl Strategy<Value = Vec<u8>> {
    const FIXED: [&[u8]; 6] =
        [&[0x55], &[RET], &[0xf3, 0x0f, 0x1e, 0xfa], &[0xf3, 0x90], &CALL, &[0xff, 0xe0]];
    let jump = (select(&[0x74_u8, 0xeb][..]), -40..40_i8);
    let instruction = prop_oneof![
        6 => select(&FIXED[..]).prop_map(Vec::from),
        3 => jump.prop_map(|(jump, by)| vec![jump, by.cast_unsigned()]),
        1 => vec(any::<u8>(), 1),
    ];
    vec(instruction, 0..10).prop_map(|it| it.concat())
}

/// Advances, offsets, registers, saved states, the two expressions that are understood, and any bytes.
fn rules() -> impl Strategy<Value = Vec<u8>> {
    const FIXED: [&[u8]; 10] = [
        &[0x41],
        &[0x04, 0xff, 0xff, 0xff, 0xff],
        &[0x0e, 16],
        &[0x0d, 6],
        &[0x86, 2],
        &[0x07, 16],
        &[0x0a],
        &[0x0b],
        &[0x0f, 3, 0x76, 0x78, 0x06],
        &[0x0f, 4, 0x77, 8, 0x80, 0],
    ];
    let instruction =
        prop_oneof![5 => select(&FIXED[..]).prop_map(Vec::from), 1 => vec(any::<u8>(), 1..4)];
    vec(instruction, 0..8).prop_map(|it| it.concat())
}

struct File {
    source: Source,
    image: Image,
}

impl File {
    fn read(bytes: &[u8]) -> Result<Self> {
        let source = Source::whole(file_with(bytes).into_file());
        Ok(Self { image: Image::read(&source, &Functions::default())?, source })
    }

    fn of(functions: &[Function]) -> Self {
        Self::read(&library(0, functions, &ON_ENTRY)).unwrap()
    }

    fn code(&self) -> Result<Code<'_>> {
        Code::new(&self.image, &self.source)
    }

    fn table(&self) -> Result<Compiled> {
        compile(&self.image.geometry, &self.source, &self.code()?.marks()?)
    }

    fn module(&self, patterns: Vec<String>) -> Result<Calls> {
        let categories = [("all".into(), patterns)].into();
        let definition = Definition { name: "x".into(), libraries: vec![], categories };
        calls::find(&self.image, &self.source, Layer(Layer::FIRST_LIBRARY), Some(&definition))
    }

    /// Every address at which something would put a probe.
    fn sites(&self) -> Vec<u64> {
        let mut sites = Vec::new();
        if let Ok(code) = self.code() {
            sites.extend(code.init_exits().unwrap_or_default());
            let calls = code.call_sites().unwrap_or_default();
            sites.extend(calls.entries.into_iter().chain(calls.exits));
        }
        let built_in = calls::find(&self.image, &self.source, Layer::MPI_IO, None);
        for calls in [built_in, self.module(vec!["*".into()])].into_iter().flatten() {
            sites.extend(calls.functions.iter().map(|it| it.entry).chain(calls.exits));
        }
        sites
    }
}

fn function(name: &str, code: Vec<u8>) -> Function {
    (name.into(), code, Vec::new())
}

proptest! {
    #![proptest_config(cases(600))]
    #[test]
    fn a_damaged_library_gets_a_searchable_table_and_probes_only_in_its_code(
        base in prop_oneof![Just(0), damage::number(), u64::MAX - 2048..],
        functions in vec((select(&NAMES[..]).prop_map(String::from), code(), rules()), 0..10),
        pokes in damage::pokes(5),
        stack in vec(damage::number(), 3..8),
    ) {
        let mut bytes = library(base, &functions, &ON_ENTRY);
        damage::poke(&mut bytes, &pokes);
        let Ok(file) = File::read(&bytes) else { return Ok(()) };
        for site in file.sites() {
            prop_assert!(file.image.geometry.segment(site).is_some_and(|it| it.executable));
        }
        let Ok(Compiled { rules, rows }) = file.table() else { return Ok(()) };
        prop_assert!(rows[0].address == 0 && rows.is_sorted_by(|a, b| a.address < b.address));
        let mut walk = Walk::new(Registers { ip: stack[0], sp: stack[1], fp: stack[2] });
        for row in rows.iter().cycle().take(MAX_FRAMES as usize) {
            let (rule, before) = (rules[usize::from(row.rule)], walk.at.sp);
            let frame = Frame { rule, activity: row.activity, ..Frame::default() };
            let word = |address: u64| Some(stack[usize::from(address.to_le_bytes()[0]) % stack.len()]);
            prop_assert!(!walk.step(&frame, word) || walk.at.sp > before || rule.kind == Rule::SIGNAL);
        }
    }
}

#[test]
fn a_sound_library_is_read_whole() {
    let file = File::of(&[function("PMPI_Init", vec![0x55, RET])]);
    assert_eq!(BTreeSet::from_iter(file.sites()), [CODE_AT, CODE_AT + 1].into());
    let on_entry = Rule { cfa_offset: 8, fp_offset: 0, kind: Rule::SP };
    assert_eq!(file.table().unwrap().rules, [Rule::default(), on_entry]);
}

#[test]
fn a_long_preamble_is_not_run_for_each_function() {
    let preamble = [&ON_ENTRY[..], &[0; 1000]].concat();
    let file = File::read(&library(0, &[function("solve", vec![RET])], &preamble)).unwrap();
    assert_eq!(file.table().unwrap().rules, [Rule::default()]);
}

#[test]
fn code_that_would_take_too_long_or_too_many_probes_is_refused() {
    let returns = File::of(&[function("PMPI_Init", vec![RET; 40_000])]);
    let calls =
        File::of(&[function("GOMP_barrier", CALL.repeat(270_000)), function("last", vec![RET])]);
    // je +1; ret
    let branches = File::of(&[function("solve", [0x74, 1, RET].repeat(40_000))]);
    let name = File::of(&[function(&"a".repeat(4000), vec![RET])]);
    for (error, cause) in [
        (returns.code().unwrap().init_exits().err(), "more than 32768 probes"),
        (calls.table().err(), "more than 262144 exits"),
        (branches.module(vec!["solve".into()]).err(), "more than 32768 probes"),
        (name.module(vec![format!("*{}", "a".repeat(1 << 22))]).err(), "too long to match"),
    ] {
        assert!(error.as_ref().is_some_and(|it| it.to_string().contains(cause)), "{error:?}");
    }
}
