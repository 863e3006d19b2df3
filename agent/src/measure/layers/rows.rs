//! Reads the layers' rows from the kernel, and makes a record's sections of them.

use super::{Bench, Legend, Watch};
use crate::{
    discover::meanings,
    lock,
    record::{
        Modules,
        modules::{
            self, Counters, Section, Table,
            catalogue::{self, Module, SIZES, SPANS},
        },
    },
};
use anyhow::Result;
use ballast_common::{
    layer::{
        Action, Cost, Key, Layer, Manner, Meaning,
        nest::layers_of,
        system,
        tally::{self, File, Name},
    },
    units::Nanos,
};
use itertools::Itertools;
use std::{
    collections::HashMap,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

const ACTIONS: [(&str, Action); 13] = [
    ("other_calls", Action::OTHER),
    ("opens", Action::OPEN),
    ("creates", Action::CREATE),
    ("closes", Action::CLOSE),
    ("syncs", Action::SYNC),
    ("data_syncs", Action::DATA_SYNC),
    ("seeks", Action::SEEK),
    ("stats", Action::STAT),
    ("views", Action::VIEW),
    ("redefs", Action::REDEF),
    ("enddefs", Action::ENDDEF),
    ("independent_waits", Action::INDEPENDENT_WAIT),
    ("collective_waits", Action::COLLECTIVE_WAIT),
];
const MANNERS: [(&str, Manner); 4] = [
    ("independent", Manner::Independent),
    ("collective", Manner::Collective),
    ("split", Manner::Split),
    ("nonblocking", Manner::Nonblocking),
];

/// One process's rows, by layer and id.
#[derive(Default)]
pub(in crate::measure) struct Rows {
    costs: Vec<(Key, Cost)>,
    files: HashMap<(u32, u64), File>,
}

impl Bench {
    /// The rows of each watch. Those that nobody wants any more are deleted.
    pub(in crate::measure) fn read(&self) -> Result<HashMap<u32, Rows>> {
        let mut all = HashMap::<_, Rows>::new();
        self.programs
            .costs
            .visit(|key, cost| all.entry(key.watch).or_default().costs.push((*key, *cost)))?;
        let tables = [&self.programs.files, &self.programs.reserved];
        for table in tables {
            table.visit(|key, file| {
                all.entry(key.watch).or_default().files.insert((key.layer, key.id), *file);
            })?;
        }
        let live = lock(&self.live).clone();
        for (watch, rows) in all.extract_if(|watch, _| !live.contains(watch)) {
            rows.costs.iter().for_each(|(key, _)| self.programs.costs.remove(key));
            for (&(layer, id), table) in rows.files.keys().cartesian_product(tables) {
                table.remove(&Key { watch, layer, id });
            }
        }
        self.found.forget_unused();
        Ok(all)
    }
}

/// `name`, from `start` unless it begins at a root. MPI-IO lets a driver's name come first.
fn path(start: &Path, name: &Name, layer: Layer) -> PathBuf {
    let bytes: &[u8] = bytemuck::cast_slice(&name.0);
    let mut parts =
        bytes.split(|byte| *byte == 0).take_while(|part| !part.is_empty()).collect_vec();
    if let Some(given) =
        parts.first_mut().filter(|_| [Layer::MPI_IO, Layer::PNETCDF].contains(&layer))
        && let Some(colon) = given.iter().position(|byte| !byte.is_ascii_alphanumeric())
        && given[colon] == b':'
    {
        *given = &given[colon + 1..];
    }
    let start = if name.0.last() == Some(&0) { start } else { Path::new("…") };
    let whole: PathBuf = [start.as_os_str()]
        .into_iter()
        .chain(parts.into_iter().rev().map(OsStr::from_bytes))
        .collect();
    whole.components().collect()
}

impl Rows {
    /// The file that a row is or lies in, and its path within that.
    fn place(&self, layer: Layer, id: u64) -> Option<(PathBuf, PathBuf)> {
        let get = |id| self.files.get(&(layer.0.into(), id));
        let chain = std::iter::successors(get(id), |row| get(row.parent));
        let mut chain = chain.take(self.files.len()).collect_vec().into_iter().rev();
        let root = Path::new("/");
        let file = path(root, &chain.next()?.name, layer);
        let inner = chain.fold(root.to_owned(), |at, row| match row.name.0[0] {
            0 => at.join("(anonymous)"),
            _ => path(&at, &row.name, layer),
        });
        Some((file, inner))
    }
}

/// The clock's readings that a row's counters need.
#[derive(Clone, Copy)]
pub(in crate::measure) struct Moment {
    /// The start of the window.
    pub(in crate::measure) start: Nanos,
    /// Its end, or the present.
    pub(in crate::measure) end: Nanos,
    /// What makes the kernel's clock Unix time.
    pub(in crate::measure) boot_unix: Nanos,
}

fn counters(file: &File, moment: Moment, epoch: u16) -> Counters {
    let calls = |action: Action| file.calls[usize::from(action.0)];
    let mut all = ACTIONS.map(|(name, action)| (name.to_owned(), calls(action))).to_vec();
    for (writes, [one, many, moved]) in
        [(false, ["read", "reads", "bytes_read"]), (true, ["write", "writes", "bytes_written"])]
    {
        let (flow, sizes) = (&file.flows[usize::from(writes)], SIZES[usize::from(writes)]);
        let kinds = MANNERS.map(|(name, manner)| (name, calls(Action::transfer(writes, manner))));
        let total = kinds.iter().map(|it| it.1).sum::<u64>()
            + calls(Action::transfer(writes, Manner::Plain));
        let order = [("sequential", flow.sequential), ("consecutive", flow.consecutive)];
        all.extend(
            kinds.into_iter().chain(order).map(|(name, count)| (format!("{name}_{many}"), count)),
        );
        all.extend([
            (many.into(), total),
            (moved.into(), flow.bytes),
            (format!("{one}_extent"), flow.extent),
        ]);
        all.extend(sizes.map(String::from).into_iter().zip(flow.sizes));
    }
    for (index, span) in file.spans.iter().enumerate().filter(|(_, it)| !it.first.is_zero()) {
        let values =
            [span.time_ns, (moment.boot_unix + span.first).0, (moment.boot_unix + span.last).0];
        all.extend(SPANS.iter().map(|names| names[index].into()).zip(values));
    }
    all.extend([
        ("unsized_calls".into(), file.unsized_calls),
        ("define_ns".into(), file.define_time(moment.end, epoch).0),
    ]);
    all.into_iter().collect()
}

/// The name and the category of a function.
fn function(legend: &Legend, layer: Layer, number: u16) -> Option<(&str, &str)> {
    if layer == Layer::POSIX {
        let (_, name, action, _) = system::CALLS.into_iter().find(|it| it.0 == number)?;
        return Some((name, meanings::category(Meaning { layer, action, ..Meaning::default() })));
    }
    legend
        .functions
        .get(usize::from(number))
        .map(|(name, category)| (name.as_str(), category.as_str()))
}

impl Watch {
    /// Its rows among `all`.
    pub(in crate::measure) fn take(&self, all: &mut HashMap<u32, Rows>) -> Rows {
        all.remove(&self.id).unwrap_or_default()
    }

    /// What all watches share.
    pub(in crate::measure) fn bench(&self) -> &Bench {
        &self.bench
    }

    /// The process's modules, and what is wrong with them.
    pub(in crate::measure) fn sections(
        &self,
        rows: &Rows,
        moment: Moment,
    ) -> (Modules, Vec<String>) {
        let (legend, mut modules) = (lock(&self.legend), Modules::default());
        let names: HashMap<_, _> =
            self.selection.modules().map(|it| (it.layer, it.key())).collect();
        for (&layer, name) in &names {
            let (mut section, gaps) = (Section::default(), legend.gaps[layer.index()]);
            let module = Module::named(name).unwrap_or(&catalogue::POSIX);
            let add = |table: &mut Table, name: &str, row: &Counters| {
                table.entry(name.into()).or_default().merge(row, module);
            };
            for (key, cost) in rows.costs.iter().filter(|it| it.0.layer == u32::from(layer.0)) {
                let [number, _, low, high]: [u16; 4] = bytemuck::cast(key.id);
                let Some((function, category)) = function(&legend, layer, number) else { continue };
                let Cost { calls, time_ns, own_ns, untimed_calls } = *cost;
                let row = [
                    ("calls", calls),
                    ("time_ns", time_ns),
                    ("own_ns", own_ns),
                    ("untimed_calls", untimed_calls),
                ];
                let row = row.into_iter().collect();
                section.totals.merge(&row, module);
                add(&mut section.functions, function, &row);
                add(&mut section.categories, category, &row);
                let outer = layers_of(bytemuck::cast([low, high]))
                    .filter_map(|it| names.get(&it))
                    .join("/");
                if !outer.is_empty() {
                    add(&mut section.within, &outer, &row);
                }
            }
            for (&(_, id), file) in rows.files.iter().filter(|it| it.0.0 == u32::from(layer.0)) {
                let row = counters(file, moment, gaps.epoch);
                let (path, inner) = match id {
                    _ if row.iter().next().is_none() => continue,
                    tally::OVERFLOW | tally::OBJECT_OVERFLOW => (modules::OVERFLOW.into(), None),
                    tally::UNNAMED => (modules::UNNAMED.into(), None),
                    _ => rows
                        .place(layer, id)
                        .map(|(path, inner)| (path, Some(inner)))
                        .unwrap_or_default(),
                };
                let path = path.to_string_lossy();
                if file.parent == 0 && id != tally::OBJECT_OVERFLOW {
                    section.totals.merge(&row, module);
                    add(&mut section.files, &path, &row);
                } else if file.is_dataset != 0 {
                    let inner = inner.map(|it| format!(":{}", it.display())).unwrap_or_default();
                    add(&mut section.datasets, &format!("{path}{inner}"), &row);
                }
            }
            let shed = gaps.past
                + gaps.since.map_or(Nanos::ZERO, |since| moment.end - since.max(moment.start));
            section.totals.merge(&[("shed_ns", shed.0)].into_iter().collect(), module);
            modules.add(name, &section);
        }
        let lost = self.bench.programs.purses.get(&self.id).map_or(0, |it| it.lost);
        let lost = (lost > 0).then(|| {
            "the node's table of modules' functions was full, so calls are missing".into()
        });
        (modules, legend.lacks.iter().cloned().chain(lost).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::Zeroable;

    fn shown(parts: &[u8], layer: Layer) -> String {
        let mut name = Name::zeroed();
        bytemuck::cast_slice_mut(&mut name.0)[..parts.len()].copy_from_slice(parts);
        path(Path::new("/"), &name, layer).display().to_string()
    }

    #[test]
    fn each_layer_names_a_file_alike() {
        assert_eq!(shown(b"a:b.nc\0out\0run", Layer::POSIX), "/run/out/a:b.nc");
        assert_eq!(shown(b"./out/b.nc\0run", Layer::HDF5), "/run/out/b.nc");
        assert_eq!(shown(b"ufs:/run/out/b.nc\0elsewhere", Layer::MPI_IO), "/run/out/b.nc");
        assert!(shown(&b"deep\0".repeat(103)[..512], Layer::POSIX).starts_with("…/de/deep/"));
    }
}
