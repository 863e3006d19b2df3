//! The memory that a process shares through the DLB library, in which its user can write anything.

use super::{cases, damage, file_with, records::check_views};
use crate::{cpus::CpuSet, kernel, measure::sheets};
use ballast_common::{
    bulletin::{self, Bulletin},
    segment::{Holder, Place, Shared},
    sheet::{self, Head, Lane, Region, Sheet},
    units::{Cpu, Nanos, Pid},
};
use proptest::{collection::vec, prelude::*};
use std::{mem::offset_of, ops::Range, sync::LazyLock};

static BULLETIN: LazyLock<&Bulletin> = LazyLock::new(|| {
    kernel::bulletin::open(&tempfile::tempdir().unwrap().path().join("socket")).unwrap()
});

fn store(bytes: &mut [u8], at: usize, word: u64) {
    bytes[at..][..8].copy_from_slice(&word.to_ne_bytes());
}

/// Rank 0 of 2, with two regions and two threads that have been in MPI.
fn sound_sheet() -> Vec<u8> {
    let (regions, lanes) = (offset_of!(Sheet, regions), offset_of!(Sheet, lanes));
    let mut bytes = vec![0; lanes + 2 * size_of::<Lane>()];
    for (at, word) in [
        (offset_of!(Head, version), sheet::VERSION),
        (offset_of!(Head, size), 2),
        (offset_of!(Head, window), 2000),
        (offset_of!(Head, lanes), 2),
        (offset_of!(Head, regions), 2),
        (regions + size_of::<Region>() + offset_of!(Region, meters), 1000),
    ] {
        store(&mut bytes, at, word);
    }
    for lane in bytes[lanes..].chunks_mut(size_of::<Lane>()) {
        store(lane, offset_of!(Lane, life), 2000);
        store(lane, offset_of!(Lane, functions), 300);
    }
    bytes
}

/// The parts of that sheet that are in use.
fn used() -> [Range<usize>; 4] {
    let [first, second] = [0, 1].map(|it| offset_of!(Sheet, lanes) + it * size_of::<Lane>());
    let region = offset_of!(Sheet, regions) + size_of::<Region>();
    [8..128, region..region + size_of::<Region>(), first..first + 128, second..second + 128]
}

proptest! {
    #![proptest_config(cases(40))]
    #[test]
    fn damaged_sheets_make_sound_reports(
        damages in vec([(); 4].map(|()| damage::pokes(4)), 1..4),
        now in damage::number(),
    ) {
        let directory = tempfile::tempdir().unwrap();
        for (name, pokes) in damages.iter().enumerate() {
            let mut bytes = sound_sheet();
            for (part, pokes) in used().into_iter().zip(pokes) {
                damage::poke(&mut bytes[part.clone()], pokes);
            }
            std::fs::write(directory.path().join(name.to_string()), bytes).unwrap();
        }
        let record = sheets::assemble([directory.path()].into_iter(), |_| Nanos(now));
        prop_assert!(record.ranks().count() <= damages.len());
        check_views(&record)?;
    }

    #[test]
    fn a_damaged_segment_offers_no_cpu_but_those_asked_about(
        holders in damage::pokes(8),
        words in vec(damage::number(), 64),
        length in prop_oneof![Just(size_of::<Shared>()), 0..size_of::<Shared>()],
        cpus in vec(0..70_u32, 0..8),
    ) {
        let (mut bytes, process) = (vec![0; size_of::<Shared>()], Pid(7));
        bytes[offset_of!(Holder, id)] = 7;
        damage::poke(&mut bytes[..2 * size_of::<Holder>()], &holders);
        for (cpu, word) in words.into_iter().enumerate() {
            store(&mut bytes, offset_of!(Shared, pools) + 8 * cpu, word);
        }
        let (file, cpus) = (file_with(&bytes[..length]), cpus.into_iter().map(Cpu).collect());
        let place = Place::find(file.as_file(), process);
        match place.and_then(|it| it.map(|it| it.idle(file.as_file(), &cpus)).transpose()) {
            Ok(idle) => prop_assert!(CpuSet::is_subset(&idle.unwrap_or_default(), &cpus)),
            Err(_) => prop_assert!(length < size_of::<Shared>()),
        }
    }

    #[test]
    fn an_offer_of_any_cpu_is_to_one_process_and_lapses(
        cpu in prop_oneof![0..4096_u32, any::<u32>()].prop_map(Cpu),
        now in damage::number().prop_map(Nanos),
    ) {
        let (bulletin, [chosen, other]) = (*BULLETIN, [Pid(7), Pid(8)]);
        bulletin.promise(cpu, chosen, now);
        bulletin.offer(cpu, true);
        let stands = CpuSet::ALL.contains(cpu) && now < now + bulletin::LIFE;
        prop_assert_eq!(bulletin.is_offered(cpu, chosen, || now), stands);
        prop_assert!(!bulletin.is_offered(cpu, other, || now));
        prop_assert!(!bulletin.is_offered(cpu, chosen, || now + bulletin::LIFE));
    }
}
