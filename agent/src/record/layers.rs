//! How the time of layers that call one another nests: PnetCDF over MPI-IO over the kernel.

use super::modules::{
    Modules, Section,
    catalogue::{self, Module},
};
use ballast_common::{layer::nest::DEPTH, units::Nanos};
use itertools::Itertools;
use std::{cmp::Reverse, collections::HashMap};

const COUNTERS: [&str; 3] = ["calls", "time_ns", "own_ns"];

/// One layer's calls from one place: from the application, or from within other layers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer<'a> {
    /// Its module's name.
    pub name: &'a str,
    /// How many layers are around it.
    pub depth: usize,
    /// Its calls.
    pub calls: u64,
    /// Their time.
    pub time_ns: Nanos,
    /// The part of that in no other layer.
    pub own_ns: Nanos,
}

/// The layers of `modules` as a tree, depth first, with the longest first at each level.
pub fn tree(modules: &Modules) -> Vec<Layer<'_>> {
    let mut within = HashMap::<_, Vec<_>>::new();
    for (name, section) in modules.known().filter(|(name, _)| catalogue::is_layer(name)) {
        let nested = section
            .within
            .iter()
            .map(|(path, row)| (path.as_str(), COUNTERS.map(|it| row.get(it))));
        let outermost = COUNTERS.map(|counter| {
            let nested = section.within.values().map(|row| row.get(counter));
            nested.fold(section.totals.get(counter), u64::saturating_sub)
        });
        let rows = nested.filter(|it| !it.0.is_empty()).chain([("", outermost)]);
        for (path, [calls, time, own]) in rows.filter(|(_, [calls, ..])| *calls > 0) {
            let layer = Layer { name, depth: 0, calls, time_ns: Nanos(time), own_ns: Nanos(own) };
            within.entry(path).or_default().push(layer);
        }
    }
    let mut layers = Vec::new();
    descend(&mut within, &mut Vec::new(), &mut layers);
    layers
}

/// Moves the layers `within` the layers of `path`, and all below them, to `layers`.
fn descend<'a>(
    within: &mut HashMap<&str, Vec<Layer<'a>>>,
    path: &mut Vec<&'a str>,
    layers: &mut Vec<Layer<'a>>,
) {
    let here = within.remove(&*path.join("/")).filter(|_| path.len() < DEPTH);
    for layer in here.into_iter().flatten().sorted_by_key(|it| Reverse(it.time_ns)) {
        layers.push(Layer { depth: path.len(), ..layer });
        path.push(layer.name);
        descend(within, path, layers);
        path.pop();
    }
}

/// The lowest I/O layer of `modules`. It has the most to say: all files, and their bytes.
pub fn lowest_io(modules: &Modules) -> Option<(&'static Module, &Section)> {
    catalogue::IO_LAYERS.into_iter().rev().find_map(|it| Some((it, modules.get(it.name)?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_layer_stands_once_under_each_of_its_callers() {
        let row = |calls: u64, time: u64| json!({"calls": calls, "time_ns": time});
        let modules = json!({
            "pnetcdf": {"version": 1, "totals": row(1, 100)},
            "mpiio": {"version": 1, "totals": row(2, 80), "within": {"pnetcdf": row(2, 80)}},
            "posix": {"version": 1, "totals": row(9, 65), "within": {"pnetcdf/mpiio": row(4, 60)}},
        });
        let modules = serde_json::from_value(modules).unwrap();
        let found = tree(&modules).iter().map(|it| (it.name, it.depth, it.time_ns.0)).collect_vec();
        assert_eq!(
            found,
            [("pnetcdf", 0, 100), ("mpiio", 1, 80), ("posix", 2, 60), ("posix", 0, 5)]
        );
    }

    #[test]
    fn names_that_look_like_paths_do_not_multiply_the_rows() {
        let path = |length| vec!["library:a"; length].join("/");
        let within: serde_json::Map<_, _> =
            (1..40).map(|it| (path(it), json!({"calls": 1}))).collect();
        let section = json!({"version": 1, "totals": {"calls": 99}, "within": within});
        let modules = serde_json::from_value(json!({path(1): section, path(2): section})).unwrap();
        assert!(tree(&modules).len() <= 2 * 40);
    }
}
