//! `DLB_ARGS`. Every option of DLB 3.7 is known, and one that has no effect here says so.

use crate::code::Code;
use itertools::Itertools;
use std::fmt::Write;

/// A longer value is refused. `DLB_GetVariable` gives at most 63 bytes of one.
const MAX_VALUE_BYTES: usize = 4096;

#[derive(Clone, Copy)]
enum Kind {
    Flag,
    Number,
    Text,
    OneOf(&'static str),
    /// Words with `:` or `,` between them. The option alone means the first.
    SomeOf(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    /// It is read at Init.
    Fixed,
    /// It may change while the program runs.
    Live,
    /// Nothing reads it.
    Ignored,
}

use Kind::{Flag, Number, OneOf, SomeOf, Text};
use Use::{Fixed, Ignored, Live};

const KNOWN: [(&str, &str, Kind, Use); 43] = [
    ("lewi", "no", Flag, Fixed),
    ("drom", "no", Flag, Fixed),
    ("talp", "none", SomeOf("default none mpi openmp gpu hwc papi"), Fixed),
    ("barrier", "yes", Flag, Fixed),
    ("ompt", "yes", Flag, Fixed),
    ("mode", "polling", OneOf("polling async"), Fixed),
    ("quiet", "no", Flag, Fixed),
    ("silent", "no", Flag, Fixed),
    ("lewi-keep-one-cpu", "no", Flag, Live),
    ("lewi-respect-cpuset", "yes", Flag, Live),
    ("lewi-mpi-calls", "all", OneOf("none all barrier collectives"), Live),
    ("lewi-barrier", "yes", Flag, Fixed),
    ("lewi-barrier-select", "", Text, Fixed),
    (
        "lewi-affinity",
        "auto",
        OneOf("auto none mask nearby-first nearby-only spread-ifempty"),
        Live,
    ),
    ("lewi-ompt", "borrow", SomeOf("borrow none lend"), Live),
    ("lewi-greedy", "no", Flag, Live),
    ("lewi-max-parallelism", "0", Number, Fixed),
    ("lewi-color", "0", Number, Fixed),
    ("talp-summary", "pop-metrics", SomeOf("pop-metrics none all process"), Fixed),
    ("talp-output-file", "", Text, Fixed),
    ("talp-partial-output", "no", Flag, Live),
    // Times can always be read from outside.
    ("talp-external-profiler", "no", Flag, Fixed),
    ("talp-region-select", "", Text, Fixed),
    ("barrier-id", "0", Number, Fixed),
    ("shm-key", "", Text, Fixed),
    // The shared memory always has room for as much as this could ask.
    ("shm-size-multiplier", "1", Number, Fixed),
    ("preinit-pid", "0", Number, Fixed),
    ("debug-opts", "", SomeOf("return-stolen lend-post-mortem"), Live),
    ("verbose", "no", Text, Ignored),
    ("verbose-format", "node:spid", Text, Ignored),
    ("instrument", "all", Text, Ignored),
    ("instrument-counters", "no", Flag, Ignored),
    ("instrument-extrae-nthreads", "0", Number, Ignored),
    ("lewi-warmup", "no", Flag, Ignored),
    ("lewi-respect-mask", "yes", Flag, Ignored),
    ("lewi-mpi", "no", Flag, Ignored),
    ("talp-openmp", "no", Flag, Ignored),
    ("talp-papi", "no", Flag, Ignored),
    ("talp-regions-per-proc", "100", Number, Ignored),
    ("talp-gpu-backend", "", Text, Ignored),
    ("talp-model", "hybrid-v2", Text, Ignored),
    ("ompt-thread-manager", "omp5", Text, Ignored),
    ("plugin", "", Text, Ignored),
];

/// A value for each option.
#[derive(Clone, Debug)]
pub(crate) struct Options([String; KNOWN.len()]);

fn index(name: &str) -> Option<usize> {
    KNOWN.iter().position(|it| it.0 == name)
}

impl Kind {
    /// The value in its usual form, or what is wrong with it.
    fn read(self, value: Option<&str>) -> Result<String, String> {
        let listed = |words: &str, word: &str| words.split(' ').any(|it| it == word);
        let lower = value.map(|it| it.trim().to_ascii_lowercase());
        match (self, lower.as_deref()) {
            (_, Some(value)) if value.len() > MAX_VALUE_BYTES => {
                Err(format!("at most {MAX_VALUE_BYTES} bytes"))
            }
            (Flag, None | Some("yes" | "true" | "1")) => Ok("yes".into()),
            (Flag, Some("no" | "false" | "0")) => Ok("no".into()),
            (Flag, _) => Err("yes or no".into()),
            (Number, _) => lower
                .and_then(|it| it.parse::<u32>().ok())
                .map(|it| it.to_string())
                .ok_or("a whole number".into()),
            (Text, _) => Ok(value.unwrap_or("yes").into()),
            (OneOf(words), Some(word)) if listed(words, word) => Ok(word.into()),
            (SomeOf(words), None | Some("yes" | "true" | "1")) => {
                Ok(words.split(' ').take(1).collect())
            }
            (SomeOf(words), Some("no" | "false" | "0")) if listed(words, "none") => {
                Ok("none".into())
            }
            (SomeOf(words), Some(list))
                if list.split_terminator([':', ',']).all(|it| listed(words, it)) =>
            {
                Ok(list.replace(',', ":"))
            }
            (OneOf(words) | SomeOf(words), _) => Err(words.replace(' ', ", ")),
        }
    }
}

impl Options {
    /// From what `DLB_Init` was `given`, and then the environment, which wins. Each complaint is
    /// about a word that had no effect.
    pub(crate) fn read(given: &str) -> (Self, Vec<String>) {
        let variable = std::env::var_os("DLB_ARGS").unwrap_or_default();
        Self::parse(&format!("{given} {}", variable.display()))
    }

    fn parse(text: &str) -> (Self, Vec<String>) {
        let mut options = Self(KNOWN.map(|it| it.1.to_owned()));
        let words = text
            .split(|it: char| it.is_whitespace() || it == '\u{feff}')
            .filter(|it| !it.is_empty());
        let mut complaints =
            words.filter_map(|word| options.take(word).err()).unique().collect_vec();
        let unmeasured =
            ["openmp", "gpu", "hwc", "papi"].into_iter().filter(|part| options.lists("talp", part));
        complaints.extend(unmeasured.map(|part| {
            format!("--talp={part} has no effect in Ballast's library, which times MPI alone")
        }));
        if options.text("lewi-affinity") == "spread-ifempty" {
            complaints.push("--lewi-affinity=spread-ifempty is taken as nearby-first".into());
        }
        (options, complaints)
    }

    fn take(&mut self, word: &str) -> Result<(), String> {
        let (name, value) =
            word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        let plain = name.strip_prefix("--").and_then(index).map(|at| (at, value));
        let negated = name
            .strip_prefix("--no-")
            .and_then(index)
            .filter(|_| value.is_none())
            .map(|at| (at, Some("no")));
        let (at, value) = plain
            .or(negated)
            .ok_or_else(|| format!("{name:.64} in DLB_ARGS is no option, and is ignored"))?;
        let (name, default, kind, usage) = KNOWN[at];
        self.0[at] = kind
            .read(value)
            .map_err(|wanted| format!("{word:.80} is ignored: --{name} takes {wanted}"))?;
        if usage == Ignored && self.0[at] != default {
            return Err(format!("--{name} has no effect in Ballast's library"));
        }
        Ok(())
    }

    /// The value of an option that is known.
    pub(crate) fn text(&self, name: &str) -> &str {
        &self.0[index(name).expect("only known options are read")]
    }

    pub(crate) fn is_on(&self, name: &str) -> bool {
        self.text(name) == "yes"
    }

    pub(crate) fn number(&self, name: &str) -> u32 {
        self.text(name).parse().unwrap_or(0)
    }

    pub(crate) fn lists(&self, name: &str, word: &str) -> bool {
        self.text(name).split([':', ',']).any(|it| it == word)
    }

    /// The value of `variable`, which is a name with its dashes.
    pub(crate) fn get(&self, variable: &str) -> Result<&str, Code> {
        Ok(&self.0[variable.strip_prefix("--").and_then(index).ok_or(Code::NO_ENTRY)?])
    }

    /// Changes a variable, if that can have an effect.
    pub(crate) fn set(&mut self, variable: &str, value: &str) -> Result<(), Code> {
        let at = variable.strip_prefix("--").and_then(index).ok_or(Code::NO_ENTRY)?;
        let (_, _, kind, Live) = KNOWN[at] else { return Err(Code::DENIED) };
        self.0[at] = kind.read(Some(value)).map_err(|_| Code::NO_ENTRY)?;
        Ok(())
    }

    /// A table of those that have an effect, or of `all`.
    pub(crate) fn table(&self, all: bool) -> String {
        let mut table = format!("{:<30}{:<16}{}\n", "Option", "Value", "Choices");
        for ((name, _, kind, usage), value) in
            KNOWN.iter().zip(&self.0).filter(|it| all || it.0.3 != Ignored)
        {
            let choices = match kind {
                _ if *usage == Ignored => "(no effect)",
                Flag => "yes no",
                Number => "(a number)",
                Text => "(text)",
                OneOf(words) | SomeOf(words) => words,
            };
            let _ = writeln!(table, "--{name:<28}{value:<15} {choices}");
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, sample::select};

    #[test]
    fn later_words_win_and_every_spelling_of_a_flag_works() {
        let (options, complaints) = Options::parse(
            "\u{feff}--lewi --drom=1\r\n --no-barrier\t--talp --mode=ASYNC --lewi=False --shm-key=Äb",
        );
        assert_eq!(complaints, [""; 0]);
        let values =
            ["lewi", "drom", "barrier", "talp", "mode", "shm-key"].map(|it| options.text(it));
        assert_eq!(values, ["no", "yes", "no", "default", "async", "Äb"]);
    }

    #[test]
    fn whatever_has_no_effect_is_named() {
        let (options, complaints) =
            Options::parse("--lewy --mode=fast --lewi-warmup --talp=mpi,gpu --verbose=no");
        assert_eq!(options.text("mode"), "polling");
        for (complaint, words) in complaints.iter().zip_eq([
            "--lewy in",
            "takes polling, async",
            "--lewi-warmup has no",
            "--talp=gpu has no",
        ]) {
            assert!(complaint.contains(words), "{complaint}");
        }
    }

    /// Any option with any value or none, or any character.
    fn word() -> impl Strategy<Value = String> {
        let value =
            "(=(yes|NO|1|none|mpi:gpu,|async|4294967295|4294967296|\\PC{0,6}|x{4090,4100}))?";
        let option = ("--(no-)?", select(KNOWN.map(|it| it.0).to_vec()), value, "[ \t\r\n]{0,2}");
        prop_oneof![4 => option.prop_map(|(a, b, c, d)| a + b + &c + &d), 1 => "\\PC"]
    }

    proptest! {
        #![proptest_config(crate::cases(64))]
        #[test]
        fn any_text_leaves_values_that_can_be_read_again(words in vec(word(), 0..12)) {
            let (options, complaints) = Options::parse(&words.concat());
            prop_assert!(complaints.iter().all(|it| it.chars().count() < 250));
            for ((_, _, kind, _), value) in KNOWN.iter().zip(&options.0) {
                prop_assert_eq!(&kind.read(Some(value)).unwrap(), value);
            }
        }
    }
}
