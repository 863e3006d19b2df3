//! Sched's group files, which say what `wrap` joins, and its definitions of how programs are run.

use crate::tasks::source::Source;
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    process::Command,
};

#[derive(Deserialize)]
struct Entry {
    name: String,
    size: u64,
    exec: bool,
    tasks: Vec<usize>,
    dependencies: Vec<Vec<usize>>,
}

#[derive(Deserialize)]
struct Definition {
    wd: Option<PathBuf>,
    arg: Vec<String>,
    #[serde(default)]
    env: Vec<String>,
}

pub(crate) struct Program {
    pub(super) name: String,
    pub(super) size: u64,
    /// Without one, somebody else starts it.
    pub(super) command: Option<Command>,
    /// For each of its tasks, those that it waits for, by their positions in the whole group.
    pub(super) after: Vec<Vec<usize>>,
}

fn command(definition: &Definition) -> Result<Command> {
    let mut command = Command::new(definition.arg.first().context("its `arg` is empty")?);
    command.args(&definition.arg[1..]);
    definition.wd.iter().for_each(|it| _ = command.current_dir(it));
    for variable in &definition.env {
        let (name, value) =
            variable.split_once('=').with_context(|| format!("{variable:?} is not NAME=VALUE"))?;
        command.env(name, value);
    }
    Ok(command)
}

pub(crate) fn read(group: &Path, definitions: Option<&Path>) -> Result<Vec<Program>> {
    let (source, other) = (Source::read(group)?, definitions.map(Source::read).transpose()?);
    let definitions: Option<HashMap<String, Definition>> =
        other.as_ref().map(|it| it.json(&it.text)).transpose()?;
    let (mut programs, mut positions) = (Vec::new(), HashMap::new());
    for text in source.json::<Vec<&RawValue>>(&source.text)?.into_iter().map(RawValue::get) {
        let Entry { name, size, exec, tasks, dependencies } = source.json(text)?;
        let make = || {
            ensure!(
                tasks.len() == dependencies.len(),
                "it needs one list of dependencies for each task"
            );
            let mut after = Vec::new();
            for (id, before) in tasks.iter().zip(&dependencies) {
                let find = |it| {
                    positions.get(it).copied().with_context(|| {
                        format!("task {id} depends on {it}, which is not before it")
                    })
                };
                after.push(before.iter().map(find).collect::<Result<_>>()?);
                ensure!(
                    positions.insert(*id, positions.len()).is_none(),
                    "task {id} is there twice"
                );
            }
            let command = exec.then(|| {
                let (file, all) = other
                    .as_ref()
                    .zip(definitions.as_ref())
                    .context("set SCHED_TASKDEF to say how it is run")?;
                command(
                    all.get(&name)
                        .with_context(|| format!("{} does not define it", file.path.display()))?,
                )
            });
            anyhow::Ok((command.transpose()?, after))
        };
        let made = { make }().with_context(|| format!("program {name:?}"));
        let (command, after) = made.map_err(|it| source.error(source.offset(text), it))?;
        programs.push(Program { name, size, command, after });
    }
    ensure!(!positions.is_empty(), source.error(0, "the group has no tasks"));
    Ok(programs)
}
