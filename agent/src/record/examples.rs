//! Records with known answers, for tests.

use super::{FunctionTime, Modules, Rank, Record, Thread, Window, World};
use ballast_common::{
    activity::Split,
    units::{Cpu, Nanos, Pid, RankId},
};

/// One world that ran for 100 s. `nodes` gives the useful seconds of each rank on each node.
pub(crate) fn job(nodes: &[&[u64]]) -> Record {
    let seconds = |seconds: u64| Nanos::millis(1000 * seconds);
    let seats =
        nodes.iter().enumerate().flat_map(|(node, ranks)| ranks.iter().map(move |it| (node, *it)));
    let ranks = seats.zip(0..).map(|((node, useful), number)| {
        let mpi_ns = seconds(100 - useful);
        let thread = Thread {
            tid: Some(Pid(1000 + number)),
            count: 1,
            name: "app".into(),
            cpus: [Cpu(number % 1024)].into_iter().collect(),
            on_cpu: Split { useful_ns: seconds(useful), mpi_ns, ..Split::default() },
            ..Thread::default()
        };
        let mut modules = Modules::default();
        modules.add_mpi_functions([(
            "MPI_Wait".into(),
            FunctionTime { time_ns: mpi_ns, calls: None },
        )]);
        Rank {
            modules,
            rank: RankId(number),
            host: format!("node{node}"),
            pid: Pid(1000 + number),
            program: "app".into(),
            window: Window { elapsed_ns: seconds(100), ..Window::default() },
            threads: vec![thread],
            ..Rank::default()
        }
    });
    let ranks: Vec<_> = ranks.collect();
    let world = World {
        id: "1".into(),
        launcher: "Hydra".into(),
        size: ranks.len().try_into().ok(),
        ranks,
    };
    Record {
        command: vec!["./app".into()],
        elapsed_ns: seconds(101),
        worlds: vec![world],
        ..Record::default()
    }
}
