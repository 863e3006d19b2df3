//! What the functions of the I/O libraries do, by their names in the C interfaces. The Fortran and
//! C++ interfaces call those.

use ballast_common::layer::{Action, Layer, Manner, Meaning};

/// A file that defines one of these symbols holds that layer.
pub const MARKS: [(&str, Layer); 3] = [
    ("PMPI_File_open", Layer::MPI_IO),
    ("ncmpi_create", Layer::PNETCDF),
    ("H5Fcreate", Layer::HDF5),
];

/// The name that reports give `symbol`, and what it does, if it is a function of `layer`.
pub fn of(layer: Layer, symbol: &str) -> Option<(&str, Meaning)> {
    // The compiler's own parts of a function have a dot.
    let plain = Meaning { layer, flags: Meaning::HANDLE, ..Meaning::default() };
    match layer {
        _ if symbol.contains('.') => None,
        Layer::MPI_IO => Some((symbol.strip_prefix('P')?, mpi_io(symbol, plain)?)),
        Layer::PNETCDF => Some((symbol, pnetcdf(symbol.strip_prefix("ncmpi_")?, plain)?)),
        Layer::HDF5 => Some((symbol, hdf5(symbol.strip_prefix("H5")?, plain)?)),
        _ => None,
    }
}

/// The category of a built-in layer's function.
pub fn category(meaning: Meaning) -> &'static str {
    let is =
        |manner| [false, true].iter().any(|&it| meaning.action == Action::transfer(it, manner));
    let waits = [Action::INDEPENDENT_WAIT, Action::COLLECTIVE_WAIT].contains(&meaning.action);
    match meaning.action.direction() {
        _ if waits || is(Manner::Nonblocking) => "non-blocking I/O",
        None => "metadata",
        Some(_) if meaning.layer == Layer::PNETCDF => "blocking I/O",
        Some(_) if is(Manner::Independent) => "independent I/O",
        Some(direction) if is(Manner::Plain) => ["reads", "writes"][direction],
        Some(_) => "collective I/O",
    }
}

fn mpi_io(symbol: &str, plain: Meaning) -> Option<Meaning> {
    if symbol == "PMPI_Type_size_x" {
        return Some(Meaning { flags: Meaning::TELLS_SIZE, ..plain });
    }
    let name = symbol.strip_prefix("PMPI_File_")?;
    let (name, large) = name.strip_suffix("_c").map_or((name, 0), |name| (name, Meaning::LARGE));
    let words: Vec<_> = name.split('_').collect();
    let has = |word| words.contains(&word);
    let action = match words[0] {
        "open" => return Some(Meaning { action: Action::OPEN, name: 2, flags: 0, ..plain }),
        "close" => {
            return Some(Meaning {
                action: Action::CLOSE,
                flags: plain.flags | Meaning::INDIRECT,
                ..plain
            });
        }
        "sync" => Action::SYNC,
        "seek" => Action::SEEK,
        "set" if has("view") => Action::VIEW,
        "read" | "write" | "iread" | "iwrite" => {
            let manner = match () {
                () if name.starts_with('i') => Manner::Nonblocking,
                () if has("begin") => Manner::Split,
                () if has("end") => Manner::SplitEnd,
                () if has("all") || has("ordered") => Manner::Collective,
                () => Manner::Independent,
            };
            let count = if has("end") { 0 } else { 3 + u8::from(has("at")) };
            let action = Action::transfer(words[0].ends_with("write"), manner);
            return Some(Meaning { action, count, flags: plain.flags | large, ..plain });
        }
        _ if has("errhandler") || has("c2f") || has("f2c") => return None,
        _ => Action::OTHER,
    };
    // Bindings that share the library have longer names, and call these.
    (!["f", "f08", "f08ts"].into_iter().any(has)).then_some(Meaning { action, ..plain })
}

fn pnetcdf(name: &str, plain: Meaning) -> Option<Meaning> {
    let (verb, noun) = name.split_once('_').unwrap_or((name, ""));
    let action = match (verb, noun) {
        ("create", "") => {
            return Some(Meaning { action: Action::CREATE, name: 2, flags: 0, ..plain });
        }
        ("open", "") => return Some(Meaning { action: Action::OPEN, name: 2, flags: 0, ..plain }),
        ("close" | "abort", "") => Action::CLOSE,
        ("redef", "") => Action::REDEF,
        ("enddef", "") | ("", "enddef") => Action::ENDDEF,
        ("sync" | "flush", "") => Action::SYNC,
        ("wait", "") => Action::INDEPENDENT_WAIT,
        ("wait", "all") => Action::COLLECTIVE_WAIT,
        ("iget" | "iput" | "bput", _) => Action::transfer(verb != "iget", Manner::Nonblocking),
        ("get" | "put" | "mget" | "mput", _) if noun.starts_with("var") => {
            let manner =
                if noun.ends_with("_all") { Manner::Collective } else { Manner::Independent };
            Action::transfer(verb.ends_with("put"), manner)
        }
        ("strerror" | "strerrno", "") => return None,
        _ => Action::OTHER,
    };
    Some(Meaning { action, ..plain })
}

/// Property lists, dataspaces and datatypes touch no file, and are called far more often.
fn hdf5(name: &str, plain: Meaning) -> Option<Meaning> {
    let (class, verb) = name.split_at_checked(1)?;
    if !"FDGOAL".contains(class) || !verb.starts_with(|it: char| it.is_ascii_lowercase()) {
        return None;
    }
    let flags = if class == "D" { plain.flags | Meaning::DATASET } else { plain.flags };
    let opening = |action, name| match class {
        "F" => Meaning { action, name: 1, flags: 0, ..plain },
        _ => Meaning { action, name, flags, ..plain },
    };
    let action = match (class, verb.trim_end_matches(['1', '2'])) {
        ("A" | "L", _) => Action::OTHER,
        (_, "create") => return Some(opening(Action::CREATE, 2)),
        (_, "create_anon") => return Some(opening(Action::CREATE, 0)),
        (_, "open") => return Some(opening(Action::OPEN, 2)),
        (_, "close") => Action::CLOSE,
        (_, "flush") => Action::SYNC,
        ("D", "read" | "read_chunk") => Action::transfer(false, Manner::Plain),
        ("D", "write" | "write_chunk") => Action::transfer(true, Manner::Plain),
        // `_multi` and `_async`, whose first argument is no handle.
        ("D", _) if verb.starts_with("read_") || verb.starts_with("write_") => {
            let action = Action::transfer(verb.starts_with('w'), Manner::Plain);
            return Some(Meaning { action, flags: 0, ..plain });
        }
        _ => Action::OTHER,
    };
    Some(Meaning { action, flags, ..plain })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_tell_the_kind_of_operation_and_where_its_count_is() {
        let [read, write] =
            [false, true].map(|writes| move |manner| Action::transfer(writes, manner));
        for (layer, symbol, expected) in [
            (Layer::MPI_IO, "PMPI_File_write_at_all_c", Some((write(Manner::Collective), 4))),
            (Layer::MPI_IO, "PMPI_File_iread_all", Some((read(Manner::Nonblocking), 3))),
            (Layer::MPI_IO, "PMPI_File_read_at_all_begin", Some((read(Manner::Split), 4))),
            (Layer::MPI_IO, "PMPI_File_write_ordered_end", Some((write(Manner::SplitEnd), 0))),
            (Layer::MPI_IO, "MPI_File_write", None),
            (Layer::PNETCDF, "ncmpi_put_vara_double_all", Some((write(Manner::Collective), 0))),
            (Layer::PNETCDF, "ncmpi_put_att_text", Some((Action::OTHER, 0))),
            (Layer::PNETCDF, "ncmpi__enddef", Some((Action::ENDDEF, 0))),
            (Layer::HDF5, "H5Dcreate2", Some((Action::CREATE, 0))),
            (Layer::HDF5, "H5D__write", None),
            (Layer::HDF5, "H5FDwrite", None),
        ] {
            assert_eq!(
                of(layer, symbol).map(|(_, it)| (it.action, it.count)),
                expected,
                "{symbol}"
            );
        }
    }
}
