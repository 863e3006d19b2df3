//! What a symbol's name says about MPI.
//!
//! One function has many symbols: `MPI_Send`, `PMPI_Send`, `mpi_send_`, `MPI_SEND`,
//! `mpi_send_f08ts_`, `MPI_Send_c`. All of them get one name and one [`Activity`].

use crate::lock;
use ballast_common::activity::Activity;
use std::{collections::HashMap, sync::Mutex};

const MAX_NAME_BYTES: usize = 80;
const OPEN_MPI_FINALIZE: &str = "ompi_mpi_finalize";

/// Each prefix, what it becomes, and whether it is of the profiling interface.
const PREFIXES: [(&str, &str, bool); 6] = [
    ("mpi_", "MPI_", false),
    ("mpix_", "MPIX_", false),
    ("pmpi_", "MPI_", true),
    ("pmpix_", "MPIX_", true),
    ("pmpir_", "MPI_", true),
    ("pmpixr_", "MPIX_", true),
];
/// What bindings add, in the order in which they come off.
const SUFFIXES: [&str; 7] = ["_large", "_f08ts", "_f08", "_fts", "_f", "_cptr", "_c"];
/// How the implementations name their own functions.
const INTERNAL_PREFIXES: [&str; 8] =
    ["ompi_", "opal_", "mca_", "MPIR_", "MPID", "MPII_", "MPIC_", "ADIO"];
/// Functions that mark a library as one of the layers under MPI.
const TRANSPORT_MARKS: [&str; 7] = [
    "ucp_init_version",
    "ucs_status_string",
    "fi_getinfo",
    "PMIx_Init",
    "PMI_Init",
    "psm2_init",
    "ibv_open_device",
];

/// A symbol that looks like an MPI entry point.
#[derive(Debug, PartialEq, Eq)]
pub struct EntryName {
    /// The function, as C spells it.
    pub function: String,
    /// Whether the symbol is the `PMPI_` twin.
    pub profiling: bool,
}

/// The function that `symbol` would be an entry point of. Other libraries use `mpi_` too, so a
/// symbol counts only in a file that also names its `PMPI_` twin.
pub fn entry_name(symbol: &str) -> Option<EntryName> {
    let (prefix, becomes, profiling) = PREFIXES.into_iter().find(|(prefix, ..)| {
        symbol.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    })?;
    let lower = symbol[prefix.len()..].to_ascii_lowercase();
    let bare = lower.trim_end_matches('_');
    let bare = SUFFIXES.iter().fold(bare, |name, suffix| name.strip_suffix(suffix).unwrap_or(name));
    let plain = bare.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let (first, rest) =
        bare.split_at_checked(1).filter(|_| plain && bare.len() <= MAX_NAME_BYTES)?;
    Some(EntryName {
        function: format!("{becomes}{}{rest}", first.to_ascii_uppercase()),
        profiling,
    })
}

/// What a function that is no entry point is for, in a file that holds an MPI.
pub fn internal_activity(symbol: &str) -> Option<Activity> {
    if symbol == OPEN_MPI_FINALIZE {
        // `MPI_Finalize` jumps here through the PLT, and leaves no frame.
        return Some(Activity::FINALIZE);
    }
    INTERNAL_PREFIXES.iter().any(|prefix| symbol.starts_with(prefix)).then_some(Activity::INTERNAL)
}

/// Whether `symbol` may be the body of an entry point: a part that the compiler split off, or
/// one of MPICH's `internal_Send` and the like.
pub fn may_be_entry_body(symbol: &str) -> bool {
    symbol.starts_with("internal_")
        || symbol.split_once('.').and_then(|(whole, _)| entry_name(whole)).is_some()
}

/// Whether a library that defines `symbol` is a transport or a process manager's client.
pub fn marks_transport(symbol: &str) -> bool {
    TRANSPORT_MARKS.contains(&symbol)
}

/// Whether `symbol` is the descriptor of an Open MPI component.
pub fn is_component(symbol: &str) -> bool {
    symbol.starts_with("mca_") && symbol.ends_with("_component")
}

/// Whether a library that defines `symbol`, and no `PMPI_Init`, is all of Open MPI but its entry
/// points: `libopen_mpi`, which serves both of its ABIs.
pub fn marks_back_end(symbol: &str) -> bool {
    symbol == OPEN_MPI_FINALIZE
}

/// Whether a program may call `function` without ever starting MPI.
pub fn is_callable_before_init(function: &str) -> bool {
    ["MPI_Initialized", "MPI_Finalized", "MPI_Get_version", "MPI_Get_library_version"]
        .contains(&function)
        || function.starts_with("MPI_Abi_")
}

/// The functions that TALP does not wrap. A loop on `MPI_Wtime` is work, not communication.
fn is_untimed(function: &str) -> bool {
    ["MPI_Wtime", "MPI_Wtick", "MPI_Aint_add", "MPI_Aint_diff", "MPI_Pcontrol"].contains(&function)
        || ["MPI_T_", "MPI_Sizeof"].iter().any(|prefix| function.starts_with(prefix))
        || ["_c2f", "_f2c", "_c2f08", "_f082c", "_f2f08", "_f082f", "_toint", "_fromint", "_fn"]
            .iter()
            .any(|end| function.ends_with(end))
}

/// Numbers the MPI functions that have been met.
#[derive(Default)]
pub struct Functions(Mutex<Numbered>);

#[derive(Default)]
struct Numbered {
    names: Vec<String>,
    numbers: HashMap<String, Activity>,
}

impl Functions {
    /// The name under which MPI time with no known function is shown.
    pub const OTHER: &str = "(other MPI code)";

    /// The number of `function`. Once the numbers run out, new functions go unnamed.
    pub fn activity(&self, function: &str) -> Activity {
        match function {
            "MPI_Init" | "MPI_Init_thread" => return Activity::INIT,
            Activity::FINALIZE_NAME => return Activity::FINALIZE,
            _ if is_untimed(function) => return Activity::UNTIMED,
            _ => {}
        }
        let mut all = lock(&self.0);
        if let Some(&known) = all.numbers.get(function) {
            return known;
        }
        let Ok(number) = u16::try_from(all.names.len() + usize::from(Activity::FIRST_NAMED)) else {
            return Activity::INTERNAL;
        };
        all.names.push(function.to_owned());
        all.numbers.insert(function.to_owned(), Activity(number));
        Activity(number)
    }

    /// The name of the function with this number.
    pub fn name(&self, activity: Activity) -> String {
        let index = activity.0.checked_sub(Activity::FIRST_NAMED);
        let named = index.and_then(|index| lock(&self.0).names.get(usize::from(index)).cloned());
        named.unwrap_or_else(|| match activity {
            Activity::INIT => "MPI_Init".into(),
            Activity::FINALIZE => Activity::FINALIZE_NAME.into(),
            _ => Self::OTHER.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_binding_gives_the_c_name() {
        for symbol in [
            "MPI_Comm_rank",
            "PMPI_Comm_rank",
            "mpi_comm_rank__",
            "MPI_COMM_RANK",
            "MPI_Comm_rank_f08",
            "pmpir_comm_rank_f08ts_large_",
            "PMPI_Comm_rank_c",
            "mpi_comm_rank_c_f08ts_",
        ] {
            let name = entry_name(symbol).unwrap();
            assert_eq!(name.function, "MPI_Comm_rank");
            assert_eq!(name.profiling, symbol.starts_with(['p', 'P']));
        }
        for symbol in ["MPIR_Send", "mpi_", "mpi_é", "PMPI_Send.cold", "compile"] {
            assert_eq!(entry_name(symbol), None, "{symbol}");
        }
    }

    #[test]
    fn numbers_are_stable_and_timers_are_not_timed() {
        let functions = Functions::default();
        let send = functions.activity("MPI_Send");
        assert_ne!(functions.activity("MPI_Recv"), send);
        assert_eq!(
            (functions.activity("MPI_Send"), functions.name(send)),
            (send, "MPI_Send".into())
        );
        assert_eq!(functions.activity("MPI_Init_thread"), Activity::INIT);
        assert_eq!(functions.activity("MPI_Wtime"), Activity::UNTIMED);
        assert_eq!(functions.activity("MPI_Comm_f2c"), Activity::UNTIMED);
        assert_eq!(functions.activity("MPI_Comm_fromint"), Activity::UNTIMED);
        assert!(functions.activity("MPI_Type_create_f90_real").is_named());
    }
}
