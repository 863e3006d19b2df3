//! Sched's `.sim` files: a JSON array of tasks, and of the times at which they are registered.

use super::profiles::Profiles;
use crate::tasks::{
    model::{Application, MAX_TASKS, Task, Workload},
    source::Source,
};
use anyhow::{Context, Result, ensure};
use ballast_common::units::Nanos;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::{borrow::Cow, collections::HashMap, num::NonZeroU32};

/// A later registration could overflow the clock.
const LATEST: Nanos = Nanos(u64::MAX / 2);

#[derive(Deserialize)]
struct Kind<'a> {
    #[serde(borrow)]
    r#type: Cow<'a, str>,
}

#[derive(Deserialize)]
struct Definition<'a> {
    id: usize,
    name: String,
    size: u64,
    checkpoints: NonZeroU32,
    #[serde(default)]
    dependencies: Vec<usize>,
    #[serde(borrow)]
    resources: &'a RawValue,
}

#[derive(Deserialize)]
struct Registration {
    tasks: Vec<usize>,
    time: Nanos,
}

pub(crate) fn read(source: &Source, profiles: &mut Profiles) -> Result<Workload> {
    let (mut defined, mut registrations, mut modes) = (HashMap::new(), Vec::new(), HashMap::new());
    for entry in source.json::<Vec<&RawValue>>(&source.text)? {
        let (text, offset) = (entry.get(), source.offset(entry.get()));
        match &*source.json::<Kind>(text)?.r#type {
            "TASKREG" => registrations.push((source.json::<Registration>(text)?, offset)),
            "TASKDEF" => {
                let Definition { id, name, size, checkpoints, dependencies, resources } =
                    source.json(text)?;
                let key = (name.clone(), size, resources.get());
                if !modes.contains_key(&key) {
                    let names: Vec<String> = source.json(resources.get())?;
                    let find = |it: &String| {
                        profiles
                            .resource(it)
                            .with_context(|| format!("the configuration has no resource {it:?}"))
                    };
                    let found = names
                        .iter()
                        .map(find)
                        .collect::<Result<_>>()
                        .and_then(|it| profiles.modes(&name, size, it));
                    modes.insert(key.clone(), found.map_err(|it| source.error(offset, it))?);
                }
                let (modes, checkpoints) = (modes[&key].clone(), checkpoints.get());
                let task = Task {
                    name,
                    size,
                    checkpoints,
                    after: dependencies,
                    arrival: Nanos::ZERO,
                    modes,
                    is_guess: false,
                };
                ensure!(
                    defined.insert(id, (task, offset)).is_none(),
                    source.error(offset, format!("task {id} is defined twice"))
                );
                ensure!(
                    defined.len() <= MAX_TASKS,
                    source.error(offset, format!("there are more than {MAX_TASKS} tasks"))
                );
            }
            _ => {}
        }
    }
    ensure!(
        !registrations.is_empty(),
        source.error(0, "there is no TASKREG entry, so nothing would run")
    );
    registrations.sort_by_key(|it| it.0.time);
    let (mut applications, mut first) = (Vec::new(), 0);
    for (Registration { tasks: mut ids, time }, offset) in registrations {
        ensure!(
            time <= LATEST,
            source.error(offset, format!("the time {time} is past the limit of {LATEST}"))
        );
        ids.sort_unstable();
        let task = |id: &usize| {
            let missing = || {
                source.error(offset, format!("task {id} is not defined, or is registered twice"))
            };
            let (mut task, offset) = defined.remove(id).ok_or_else(missing)?;
            for before in &mut task.after {
                let wrong = |why| {
                    source.error(offset, format!("task {id} depends on task {before}, {why}"))
                };
                ensure!(*before < *id, wrong("whose id is not lower: that could be a cycle"));
                *before = first
                    + ids
                        .binary_search(before)
                        .map_err(|_| wrong("which is not registered with it"))?;
            }
            Ok(task)
        };
        applications
            .push(Application { at: time, tasks: ids.iter().map(task).collect::<Result<_>>()? });
        first += ids.len();
    }
    Ok(Workload { resources: profiles.resources.clone(), applications })
}
