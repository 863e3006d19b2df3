//! Malleable tasks: what adapting, resizing and parking cost, and what resizing gains.

use super::{
    Bench,
    graphs::{report, seconds},
    row,
    statistics::{median, plain},
};
use anyhow::Result;
use serde_json::{Value, json};
use xtask::{mpi::Mpi, truth};

const ROUNDS: usize = 3;

/// Writes `g.json`. Each task is its arguments, its least and most ranks, and the task that it waits for.
fn graph(bench: &Bench, mpi: Mpi, tasks: &[(&str, [u32; 2], Option<usize>)]) -> Result<()> {
    let library = mpi.build_task("tests/programs/malleable.c")?;
    let node = |(id, (args, [least, most], after)): (usize, &(&str, [u32; 2], Option<usize>))| {
        json!({
            "id": id.to_string(), "lib": library, "args": args, "after": after.map(|it| it.to_string()),
            "init": "init_func", "func": "task_func", "finalize": "finalize_func", "expand_send": "expand_send", "expand_recv": "expand_recv",
            "hints": { "num_min": least, "num_max": most },
        })
    };
    bench.shell.remove_path("g.json.times")?;
    Ok(bench.shell.write_file(
        "g.json",
        json!({ "graph": { "nodes": tasks.iter().enumerate().map(node).collect::<Value>() } })
            .to_string(),
    )?)
}

fn costs(bench: &Bench, mpi: Mpi) -> Result<()> {
    graph(bench, mpi, &[("cost", [2, 2], None)])?;
    let printed = bench.script("ballast tasks run -q g.json -n 2")?;
    let [adapt, two] = ["adapt", "two"].map(|key| {
        truth::lines(&printed, "cost ")
            .iter()
            .filter_map(|it| Some(it[key].parse::<f64>().ok()? * 1e9))
            .collect::<Vec<_>>()
    });
    row(
        &format!("{mpi:?}: idle dtg_task_adapt"),
        &plain(&adapt, "ns"),
        "",
        &format!("two broadcasts, {}", plain(&two, "ns")),
    );

    let turns = 100;
    graph(bench, mpi, &[(&format!("sizes 1{}", " 2 1".repeat(turns)), [1, 1], None)])?;
    let report = report(bench, "run g.json -n 2")?.0;
    let times = report["malleable"][0]["resize_ns"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| Ok(seconds(it)? * 1e3));
    let times = times.collect::<Result<Vec<_>>>()?;
    let [longest, whole] = [
        times.iter().copied().fold(0.0, f64::max),
        seconds(&report["makespan_ns"])? * 1e3 / (2 * turns) as f64,
    ];
    for (first, what) in ["growing", "shrinking"].into_iter().enumerate() {
        let times: Vec<_> = times.iter().copied().skip(first).step_by(2).collect();
        row(&format!("{mpi:?}: {what}, beyond the callbacks"), &plain(&times, "ms"), "", "5 ms");
    }
    row(
        &format!("{mpi:?}: the longest; from wish to wish"),
        &format!("{longest:.2} ms; {whole:.2} ms"),
        "",
        "5 ms",
    );

    graph(bench, mpi, &[("until end", [1, 1], None)])?;
    let printed = bench.script(
        r#"rm -f end; ballast tasks run -q g.json -n 2 & sleep 2
        parked=$(ballast mask list | awk '$3 == 1 && $6 == "dtg_rank" { print $1 }')
        ran() { cat /proc/$parked/task/*/schedstat | awk '{ sum += $1 } END { printf "%d", sum }'; }
        before=$(ran); sleep 5; echo "parked ns=$(($(ran) - before))"; touch end; wait"#,
    )?;
    row(
        &format!("{mpi:?}: a parked rank, of a core"),
        &format!("{:.4}%", super::field(&printed, "parked ", "ns")? / 5e7),
        "",
        "0.1%",
    );
    Ok(())
}

/// The tasks may have up to their `most` ranks, or have those of each `fixed` allocation.
fn uneven<const N: usize>(
    bench: &Bench,
    (ranks, ideal): (u32, f64),
    tasks: [(&str, Option<usize>); N],
    most: [u32; N],
    fixed: &[[u32; N]],
) -> Result<()> {
    let choices: Vec<_> = [most.map(|it| [1, it])]
        .into_iter()
        .chain(fixed.iter().map(|it| it.map(|it| [it; 2])))
        .collect();
    let mut times = vec![Vec::new(); choices.len()];
    for _ in 0..ROUNDS {
        for (sizes, times) in choices.iter().zip(&mut times) {
            graph(
                bench,
                Mpi::OpenMpi,
                &tasks
                    .iter()
                    .zip(sizes)
                    .map(|(it, sizes)| (it.0, *sizes, it.1))
                    .collect::<Vec<_>>(),
            )?;
            times.push(
                100.0
                    * (seconds(
                        &report(bench, &format!("run g.json -n {ranks}"))?.0["makespan_ns"],
                    )? / ideal
                        - 1.0),
            );
        }
    }
    let best = times[1..].iter().map(|it| median(it)).fold(f64::MAX, f64::min);
    row(
        &format!("{N} tasks on {ranks} ranks, above the ideal {ideal} s"),
        &plain(&times[0], "%"),
        &format!("best fixed: {best:.1}%"),
        "10%",
    );
    Ok(())
}

pub(super) fn all(bench: &Bench) -> Result<()> {
    Mpi::ALL.into_iter().try_for_each(|it| costs(bench, it))?;
    uneven(
        bench,
        (2, 2.0),
        [("work 300 10", None), ("work 100 10", None)],
        [2, 1],
        &[[1, 1], [2, 1]],
    )?;
    // More ranks than cores, so these tasks sleep for their work.
    let tasks =
        [("work 100 160 sleep", None), ("work 50 60 sleep", None), ("work 50 100 sleep", Some(1))];
    uneven(
        bench,
        (8, 3.0),
        tasks,
        [8, 2, 8],
        &[[6, 2, 2], [5, 2, 3], [4, 2, 4], [8, 2, 8], [6, 2, 8]],
    )
}
