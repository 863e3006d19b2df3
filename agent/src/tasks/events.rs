//! Sched's event log: one JSON object a line, with times in nanoseconds and energy in millijoules.

use super::{
    conductor::Settings,
    history::{Fate, State},
    model::{Resource, Task, TaskId},
    plan::{Family, Part, Plan, Problem},
};
use anyhow::{Context, Result, ensure};
use ballast_common::units::Nanos;
use itertools::Itertools;
use serde_json::{Value, json};
use std::{
    fs::{File, TryLockError},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

struct Sink {
    path: PathBuf,
    file: BufWriter<File>,
    /// Whether its lines have the two more keys of a simulation's log.
    is_simulation: bool,
    /// A log that cannot be written does not stop the tasks.
    health: io::Result<()>,
}

#[derive(Default)]
pub(crate) struct Log {
    sinks: Vec<Sink>,
    /// The time of day at zero.
    pub(crate) epoch: Nanos,
    schedules: usize,
}

/// Why a log cannot be written.
#[derive(Debug)]
pub(crate) struct InUse;

impl std::fmt::Display for InUse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another log is being written there")
    }
}

fn stamp(time: Nanos) -> String {
    format!("{}.{:09}", time.0 / 1_000_000_000, time.0 % 1_000_000_000)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the event log to {}", path.display())
}

impl Log {
    pub(crate) fn add(&mut self, path: Option<&Path>, is_simulation: bool) -> Result<()> {
        let Some(path) = path else { return Ok(()) };
        let open = || {
            let file = File::options().append(true).create(true).open(path)?;
            if file.metadata()?.is_file() && !path.starts_with("/dev") {
                ensure!(!matches!(file.try_lock(), Err(TryLockError::WouldBlock)), InUse);
                file.set_len(0)?;
            }
            Ok(file)
        };
        let file = BufWriter::new(open().with_context(|| cannot_write(path))?);
        self.sinks.push(Sink { path: path.into(), file, is_simulation, health: Ok(()) });
        Ok(())
    }

    pub(super) fn is_open(&self) -> bool {
        !self.sinks.is_empty()
    }

    /// `fields` gives an object, and is called only if somebody keeps the log.
    pub(crate) fn write(&mut self, now: Nanos, event: &str, fields: impl FnOnce() -> Value) {
        let Some(Value::Object(fields)) = self.is_open().then(fields) else { return };
        for sink in self.sinks.iter_mut().filter(|it| it.health.is_ok()) {
            let mut line = json!({ "time": stamp(now), "event": event });
            if sink.is_simulation {
                (line["walltime"], line["simevent"]) = (stamp(now).into(), event.into());
            }
            fields.iter().for_each(|(key, value)| line[key] = value.clone());
            sink.health = writeln!(sink.file, "{line}");
        }
    }

    pub(crate) fn mark(&mut self, now: Nanos, event: &str) {
        self.write(now, event, || json!({}));
    }

    pub(crate) fn flush(&mut self) {
        self.sinks
            .iter_mut()
            .filter(|it| it.health.is_ok())
            .for_each(|it| it.health = it.file.flush());
    }

    pub(super) fn begin(&mut self, resources: &[Resource], settings: &Settings) {
        let (now, epoch, tuning) = (Nanos::ZERO, self.epoch, &settings.tuning);
        self.write(now, "SCHEDULER_START", || json!({ "realtime": stamp(epoch) }));
        self.write(
            now,
            "RESOURCES",
            || json!({ "resources": resources.iter().map(|it| &it.name).collect_vec() }),
        );
        self.write(now, "ALGORITHM", || json!({ "algorithm": settings.algorithm.to_string() }));
        let parameters = match settings.algorithm.family {
            Family::Switching => {
                json!({ "sa_ratio_lower": tuning.ratio_lower, "sa_ratio_higher": tuning.ratio_higher })
            }
            Family::Kpb => json!({ "kpb_percentage": tuning.kpb_share }),
            Family::Genetic | Family::Best => json!({ "genetic_seed": tuning.seed }),
            Family::Annealing => json!({
                "genetic_seed": tuning.seed,
                "simann_init_prob": tuning.first_chance,
                "simann_loops_factor": tuning.loops_factor,
                "simann_reduce": tuning.cooling,
                "simann_min_prob": tuning.last_chance,
            }),
            _ => json!({}),
        };
        for (name, value) in parameters.as_object().into_iter().flatten() {
            self.write(now, "ALGORITHM_PARAM", || json!({ "name": name, "value": value }));
        }
    }

    pub(super) fn new_task(&mut self, now: Nanos, id: TaskId, task: &Task, resources: &[Resource]) {
        let Task { name, size, checkpoints, after, modes, .. } = task;
        self.write(now, "NEWTASK", || {
            let names = modes.iter().map(|it| &resources[it.resource].name).collect_vec();
            json!({ "id": id, "res": names, "dep": after, "name": name, "size": size, "checkpoints": checkpoints })
        });
    }

    pub(super) fn start_task(&mut self, now: Nanos, id: TaskId, resource: &Resource, to: u32) {
        self.write(now, "TASK_START", || {
            json!({ "id": id, "res": resource.name, "target_progress": to, "on_end": "TASK_ONEND_SUSPENDS" })
        });
    }

    pub(super) fn end_task(&mut self, now: Nanos, id: TaskId, fate: &Fate) {
        let is_done = fate.state == State::Done;
        let (event, state, [finished, aborted]) = if is_done {
            ("TASK_FINISHED", "POST", [now.0, 0])
        } else {
            ("TASK_ABORTED", "ABORTED", [0, now.0])
        };
        self.write(now, event, || json!({ "id": id }));
        self.write(now, "ENDTASK", || {
            let started = fate.started.unwrap_or_default();
            let times = json!({ "added": fate.added, "started": started, "finished": finished, "aborted": aborted });
            json!({ "id": id, "times": times, "state": state })
        });
    }

    /// Planning counts as taking no time, so that a simulation's log is always the same.
    pub(super) fn schedule(&mut self, now: Nanos, schedule: Option<Value>) {
        let Some(mut schedule) = schedule else { return };
        let id = self.schedules;
        (self.schedules, schedule["id"]) = (id + 1, id.into());
        self.mark(now, "COMPUTER_UPDATE");
        self.mark(now, "COMPUTER_ALGOSTART");
        self.write(now, "COMPUTER_ALGOSTOP", || json!({ "duration": 0.0 }));
        self.write(now, "SCHEDULE", || json!({ "schedule": schedule }));
        self.write(now, "EXECUTOR_NEWSCHEDULE", || json!({ "id": id }));
    }

    pub(crate) fn end(mut self, now: Nanos) -> Result<()> {
        self.mark(now, "SCHEDULER_STOP");
        self.flush();
        self.sinks.into_iter().try_for_each(|it| it.health.with_context(|| cannot_write(&it.path)))
    }
}

/// A plan as the log has it, with times from its start.
pub(super) fn schedule(problem: &Problem, plan: &Plan) -> Value {
    let (now, mut lanes) = (problem.now, vec![Vec::<&Part>::new(); problem.resources.len()]);
    for part in &plan.parts {
        lanes[problem.jobs[part.job].task.modes[part.mode].resource].push(part);
    }
    let entry = |part: &Part, next: Option<&&Part>| {
        let (job, steps) = (&problem.jobs[part.job], part.to - part.from);
        let cost = job.task.modes[part.mode].cost;
        let [init, fini] = if part.goes_on { [Nanos::ZERO; 2] } else { [cost.init, cost.fini] };
        json!({
            "id": job.id,
            "part": u8::from(part.from > job.from),
            "start_progress": part.from,
            "stop_progress": part.to,
            "current_progress": job.from,
            // Sched numbers PRE 0, and RUNNING 2.
            "current_state": 2 * u8::from(job.running.is_some()),
            "time_ready": part.start - now,
            "time_finish": part.end - now,
            "duration_total": part.end - part.start,
            "duration_init": init,
            "duration_compute": job.task.compute(part.mode, steps),
            "duration_fini": fini,
            "duration_break": next.map(|it| it.start - part.end).unwrap_or_default(),
            "energy": job.task.joules(part.mode, steps) * 1e3,
        })
    };
    let entries = |parts: &Vec<&Part>| {
        parts.iter().enumerate().map(|(index, it)| entry(it, parts.get(index + 1))).collect_vec()
    };
    json!({
        "compute_start": now,
        "compute_stop": now,
        "compute_duration": 0,
        "duration": plan.end - now,
        "active_tasks": problem.jobs.len(),
        "static_energy": plan.idle_joules * 1e3,
        "dynamic_energy": plan.joules * 1e3,
        "total_energy": (plan.idle_joules + plan.joules) * 1e3,
        "tasks": lanes.iter().map(entries).collect_vec(),
    })
}
