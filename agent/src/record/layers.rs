//! How the time of layers that call one another nests: PnetCDF over MPI-IO over the kernel.

use super::modules::{Modules, catalogue};
use ballast_common::units::Nanos;
use itertools::Itertools;
use std::cmp::Reverse;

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
    let mut layers = Vec::new();
    descend(modules, &mut Vec::new(), &mut layers);
    layers
}

fn descend<'a>(modules: &'a Modules, path: &mut Vec<&'a str>, layers: &mut Vec<Layer<'a>>) {
    let (key, depth) = (path.join("/"), path.len());
    let probed = modules.known().filter(|(name, _)| catalogue::is_layer(name));
    let here = probed.filter_map(|(name, section)| {
        let count = |counter| match section.within.get(&key) {
            _ if depth == 0 => {
                let nested = section.within.values().map(|row| row.get(counter));
                nested.fold(section.totals.get(counter), u64::saturating_sub)
            }
            row => row.map_or(0, |row| row.get(counter)),
        };
        let [calls, time, own] = ["calls", "time_ns", "own_ns"].map(count);
        (calls > 0).then_some(Layer {
            name,
            depth,
            calls,
            time_ns: Nanos(time),
            own_ns: Nanos(own),
        })
    });
    for layer in here.sorted_by_key(|it| Reverse(it.time_ns)) {
        path.push(layer.name);
        layers.push(layer);
        descend(modules, path, layers);
        path.pop();
    }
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
}
