//! What people type and clients send: masks, policies, topologies, module files, the agent's
//! configuration, and requests.

use super::{cases, damage, file_with};
use crate::{
    control::{placement, topology::Topology},
    cpus::CpuSet,
    discover::selection::Selection,
    serve::config::Source,
};
use ballast_common::{
    order::{Enforcer, Order, Scheduler},
    thread::MAX_CPUS,
    units::Pid,
    wire::{self, Envelope, Request},
};
use proptest::{prelude::*, sample::Index};
use serde_json::json;
use std::sync::LazyLock;

const MASKS: &[&str] = &["0-3,8", "0-15:4, 2047", "0xf0,0000000f", "0b1100"];
const POLICIES: &[&str] = &[
    "scatter:numanode/2",
    "bunch:socket",
    "compact:4/2",
    "spread/3",
    "numa/2",
    "alternate",
    "distrib",
    "linear/4",
    "0,2-4:1:5:6",
    "mvapich",
];
const TOPOLOGIES: &[&str] = &[
    "package:2 core:4 pu:2",
    "package:2 numa:2 l3:1 core:2 pu:1",
    "package:2 [numa(memory=1GB)] core:2 pu:2(indexes=0,4,1,5,2,6,3,7)",
    "2 3 2",
];
const MODULES: &[&str] = &[
    "name = \"fft\"\nlibraries = [\"libfftw3.so*\"]\n[categories]\nrun = [\"fftw_execute*\", \"f?\"]\nplan = [\"p\"]\n",
];
const CONFIGURATIONS: &[&str] = &[
    "listen = \"127.0.0.1:9756\"\nsampling_percent = 0.12\n[metrics]\nranks = true\nkeep_finished_seconds = 180\n",
    "[store]\nmax_mebibytes = 1024\nmax_days = 30\n[allow]\nprobes = [\"root\"]\n",
];

static MACHINE: LazyLock<Topology> = LazyLock::new(|| Topology::load(TOPOLOGIES[1]).unwrap());

fn requests() -> Vec<Request> {
    let (cpus, job) = (Box::new(MASKS[0].parse().unwrap()), || "ada:7".to_owned());
    vec![
        Request::Jobs(20),
        Request::Job(job()),
        Request::Steer(Order::Set { pid: Pid(7), cpus, steal: true, enforcer: Enforcer::Auto }),
        Request::Steer(Order::Place { job: job(), policy: POLICIES[0].into() }),
        Request::Steer(Order::Lend { job: job(), on: true, scheduler: Scheduler::Auto }),
    ]
}

proptest! {
    #![proptest_config(cases(400))]
    #[test]
    fn a_mask_that_is_read_holds_a_cpu_and_survives_its_text(text in damage::text(MASKS)) {
        if let Ok(cpus) = text.parse::<CpuSet>() {
            prop_assert!(!cpus.is_empty());
            prop_assert_eq!(cpus.to_string().parse(), Ok(cpus));
        }
    }

    #[test]
    fn a_policy_is_refused_or_gives_each_rank_allowed_cpus(
        text in damage::text(POLICIES),
        value in damage::text(&["2", "hybrid", "compact", "socket", "0:1:2"]),
        variable in "CPU_MAPPING|POLICY|LEVEL|PIVOT_CORE_ID|THREADS|UNSET",
        allowed in damage::text(&["0-7", "1-6"]),
        ranks in prop_oneof![4 => 0..5_u32, 1 => any::<u32>()],
    ) {
        let policy = placement::resolve(&text, &|name| name.contains(&variable).then(|| value.clone()));
        let (Ok(Some(policy)), Ok(allowed)) = (policy, allowed.parse()) else { return Ok(()) };
        prop_assert_eq!(policy.to_string().parse(), Ok(policy.clone()));
        if let Ok(masks) = placement::place(&MACHINE, &allowed, &policy, ranks, 1) {
            prop_assert_eq!(masks.len(), ranks as usize);
            prop_assert!(masks.iter().all(|it| !it.is_empty() && it.is_subset(&allowed)));
        }
    }

    #[test]
    fn a_described_machine_has_a_possible_number_of_cpus(text in damage::text(TOPOLOGIES)) {
// Other text could name a file.
        if !text.contains('/') && let Ok(machine) = Topology::load(&text) {
            prop_assert!((1..=MAX_CPUS as usize).contains(&machine.cpus().len()));
        }
    }

    #[test]
    fn a_module_file_that_is_accepted_reaches_the_agent_whole(text in damage::text(MODULES)) {
        if let Ok(selection) = Selection::of(&[file_with(text).path()]) {
            prop_assert_eq!(Selection::from_value(&selection.value()), Some(selection));
        }
    }

    #[test]
    fn a_configuration_is_in_range_or_its_line_is_named(text in damage::text(CONFIGURATIONS)) {
        let file = file_with(text);
        match Source::new(Some(file.path().into())).load() {
            Ok(config) => prop_assert!(config.sampling_percent.0 <= 5.0 && config.bounds().bytes > 0),
            Err(error) => prop_assert!(format!("{error:#}").contains("line "), "{error:#}"),
        }
    }

    #[test]
    fn a_request_is_refused_or_means_one_thing(
        which: Index,
        edits in damage::edits(3),
        pokes in damage::pokes(2),
    ) {
        let mut message = json!(Envelope { protocol: wire::PROTOCOL, request: which.get(&requests()) });
        damage::edit(&mut message, &edits);
        let mut bytes = wire::frame(&message).unwrap();
        damage::poke(&mut bytes, &pokes);
        let (prefix, body) = bytes.split_first_chunk().unwrap();
        let Ok(buffer) = wire::buffer(*prefix, wire::MAX_REQUEST_BYTES) else { return Ok(()) };
        prop_assert!(buffer.len() <= wire::MAX_REQUEST_BYTES as usize);
        if let Ok(read) = serde_json::from_slice::<Envelope<Request>>(&body[..buffer.len().min(body.len())]) {
            let again: Envelope<Request> = serde_json::from_value(json!(read)).unwrap();
            prop_assert_eq!(json!(again), json!(read));
        }
    }
}
