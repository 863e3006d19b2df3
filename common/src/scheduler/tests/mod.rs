//! The policy on a simulated machine, which does to it what the kernel does.

mod machine;

use super::*;
use machine::{Simulation, Thread};
use proptest::{collection::vec, prelude::*};

/// A world of ranks with `own` CPUs and `threads` threads each. Each first thread is its caller.
fn world(cpus: u32, own: u32, threads: u32) -> Simulation {
    let mut machine = Simulation::new(cpus);
    for rank in 0..cpus / own {
        let (process, home) = (Pid(rank + 1), rank * own..(rank + 1) * own);
        machine.enter(process, Part::LENDER, home.clone());
        machine.add(Thread::new(process, home));
        for _ in 1..threads {
            machine.add(Thread { cpu: Cpu(rank * own).into(), ..Thread::new(process, 0..cpus) });
        }
    }
    machine
}

fn ordinary(machine: &mut Simulation, cpus: core::ops::Range<u32>, weight: u32) -> usize {
    let thread = machine.add(Thread { weight, ..Thread::new(Pid(9999), cpus) });
    machine.wake(thread);
    thread
}

#[test]
fn a_waiter_gives_way_polls_on_time_and_takes_its_cpu_back() {
    let machine = world(2, 1, 2);
    for thread in [0, 1, 2] {
        machine.wake(thread);
    }
    machine.set_polling(2, true);
    machine.run(Nanos::millis(500));
    assert!(machine.share(0) > 0.97 && machine.share(1) > 0.95, "{}", machine.share(1));
    assert!(machine.longest_wait(2) <= Nanos::millis(1));

    machine.set_polling(2, false);
    machine.run(Nanos::millis(1));
    assert_eq!(machine.running(Cpu(1)), Some(2));
    machine.run(Nanos::millis(500));
    assert!(machine.share(2) > 0.999 && (machine.share(0) - machine.share(1)).abs() < 0.03);
    let tally = machine.tally(Cpu(1)).unwrap().get();
    assert!(tally.loans > 0 && tally.reclaims > 0 && tally.polls > 450, "{tally:?}");
}

#[test]
fn a_guest_goes_to_the_sibling_then_the_cache_then_the_node() {
    let machine = world(256, 1, 5);
    (0..256).for_each(|rank| machine.wake(5 * rank));
    let waiting = [200, 70, 99, 97];
    for rank in waiting {
        machine.set_polling(5 * rank, true);
    }
    machine.run(Nanos::millis(10));
    for (guest, cpu) in (1..).zip(waiting.into_iter().rev()) {
        machine.wake(5 * 96 + guest);
        assert_eq!(machine.running(Cpu(u32::try_from(cpu).unwrap())), Some(5 * 96 + guest));
    }
}

#[test]
fn a_team_shares_the_cpus_that_it_gets_evenly() {
    let machine = world(8, 2, 8);
    (0..8).chain([8, 16, 24]).for_each(|thread| machine.wake(thread));
    for thread in [8, 16] {
        machine.set_polling(thread, true);
    }
    machine.run(Nanos::millis(1000));
    let shares: Vec<_> = (0..8).map(|thread| machine.share(thread)).collect();
    assert!(shares.iter().sum::<f64>() > 6.9 && shares.iter().all(|it| *it > 0.75), "{shares:?}");
    assert!(machine.share(24) > 0.999);
}

#[test]
fn ordinary_threads_share_by_weight_and_spread_out() {
    let mut machine = Simulation::new(4);
    let pinned = [100, 100, 33].map(|weight| ordinary(&mut machine, 0..1, weight));
    let free = [(); 9].map(|()| ordinary(&mut machine, 1..4, 100));
    machine.run(Nanos::millis(4000));
    for (thread, share) in pinned.into_iter().zip([0.429, 0.429, 0.142]) {
        assert!((machine.share(thread) - share).abs() < 0.02, "{}", machine.share(thread));
    }
    assert!(free.iter().all(|it| (machine.share(*it) - 0.333).abs() < 0.05));
}

#[test]
fn the_lightest_thread_and_a_meek_borrower_run_long_before_the_watchdog_barks() {
    let mut machine = world(2, 1, 1);
    machine.enter(Pid(7), Part::MEEK, 0..0);
    let meek = machine.add(Thread::new(Pid(7), 0..2));
    for thread in [0, 1, meek] {
        machine.wake(thread);
    }
    let [light, ..] = [1, 8668, 8668].map(|weight| ordinary(&mut machine, 0..1, weight));
    machine.run(Nanos::millis(8000));
    assert!([light, meek, 0].iter().all(|it| machine.longest_wait(*it).0 < WATCHDOG.0 / 2));
    assert!(machine.share(1) > 0.98 && machine.share(meek) < 0.02);
    machine.set_polling(1, true);
    machine.run(Nanos::millis(500));
    assert!(machine.share(meek) > 0.9);
    assert!(machine.tally(Cpu(1)).unwrap().get().visited > Nanos::millis(450));
}

#[test]
fn threads_leave_a_cpu_that_a_real_time_task_holds() {
    let machine = world(4, 2, 6);
    (0..7).for_each(|thread| machine.wake(thread));
    machine.set_polling(0, true);
    machine.run(Nanos::millis(20));
    for cpu in [0, 2] {
        machine.hold(Cpu(cpu));
    }
    machine.run(Nanos::millis(2000));
    assert!((0..7).all(|thread| machine.longest_wait(thread) < Nanos::millis(200)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: proptest::test_runner::RngSeed::Fixed(6),
        ..ProptestConfig::default()
    })]

    /// The simulation itself fails if a thread is queued outside its affinity, or an event takes too many steps.
    #[test]
    fn no_cpu_is_wasted_no_owner_waits_for_a_guest_and_nobody_starves(
        cpus in proptest::sample::select(vec![2_u32, 6, 8, 64, 130, 1024]),
        own in 1..3_u32,
        spares in 0..4_u32,
        strangers in vec((any::<u32>(), 1..9_u32, 30..300_u32), 0..6),
        phases in vec((any::<u64>(), 0..100_u64), 1..4),
    ) {
        let (team, mut machine) = (own + spares, world(cpus, own, own + spares));
        for (first, count, weight) in strangers {
            ordinary(&mut machine, first % cpus..(first % cpus + count).min(cpus), weight);
        }
        for (mut random, busy) in phases {
            for caller in (0..cpus / own).map(|rank| (rank * team) as usize) {
                random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let works = (random >> 33) % 100 < busy;
                machine.set_polling(caller, !works);
                machine.wake(caller);
                for worker in caller + 1..caller + team as usize {
                    if works { machine.wake(worker) } else { machine.sleep(worker) }
                }
            }
            machine.run(Nanos::millis(24));
            machine.run(Nanos::millis(100));
            prop_assert_eq!(machine.waste(), None);
            prop_assert_eq!(machine.usurper(), None);
            for thread in 0..machine.threads() {
                let limit = Nanos::millis(if machine.is_polling(thread) { 1 } else { 99 });
                prop_assert!(machine.longest_wait(thread) <= limit, "thread {}", thread);
            }
        }
    }
}
