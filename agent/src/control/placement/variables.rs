//! MVAPICH's binding variables, and how they combine with a policy from the command line.

use super::policy::{self, Level, Policy, Rule, one_of};
use anyhow::{Result, anyhow};

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// An empty variable counts as unset.
    fn exactly<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let value = self.0(name).filter(|it| !it.trim().is_empty());
        value.map(|it| parse(it.trim()).map_err(|why| anyhow!("{name}: {why}"))).transpose()
    }

    fn get<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>> {
        match self.exactly(&format!("MVP_{name}"), &parse)? {
            None => self.exactly(&format!("MV2_{name}"), &parse),
            found => Ok(found),
        }
    }

    fn flag(&self, name: &str) -> Result<Option<bool>> {
        const WORDS: [(&str, bool); 6] = [
            ("yes", true),
            ("no", false),
            ("true", true),
            ("false", false),
            ("on", true),
            ("off", false),
        ];
        self.get(name, |text| {
            let number = text.parse::<i32>().map(|it| it != 0);
            number.or_else(|_| one_of(&WORDS, text).map_err(|why| why + ", or a number"))
        })
    }

    /// The rule that the variables name, before its level or pivot is filled in.
    fn rule(&self) -> Result<Rule> {
        let (bunch, scatter) = (Rule::Bunch(Level::Core), Rule::Scatter(Level::Core));
        let policies =
            [("bunch", Some(bunch.clone())), ("scatter", Some(scatter)), ("hybrid", None)];
        match self.get("CPU_BINDING_POLICY", |it| one_of(&policies, it))? {
            Some(Some(rule)) => return Ok(rule),
            // No hybrid policy has a level, and the user guide calls bunch the default.
            None if self.level()? != Level::Core => return Ok(bunch),
            _ => {}
        }
        let hybrids = [
            ("linear", Rule::Linear),
            ("compact", Rule::Compact(0)),
            ("spread", Rule::Spread),
            ("bunch", Rule::Linear),
            ("scatter", Rule::Alternate),
            ("numa", Rule::Numa),
        ];
        let named = self.get("HYBRID_BINDING_POLICY", |it| one_of(&hybrids, it))?;
        // MVAPICH 3 changed the default along with the prefix.
        let is_third =
            ["ENABLE_AFFINITY", "CPU_BINDING_POLICY", "CPU_BINDING_LEVEL", "THREADS_PER_PROCESS"]
                .iter()
                .any(|name| self.0(&format!("MVP_{name}")).is_some_and(|it| !it.trim().is_empty()));
        Ok(named.unwrap_or(if is_third { Rule::Spread } else { Rule::Linear }))
    }

    fn level(&self) -> Result<Level> {
        Ok(self.get("CPU_BINDING_LEVEL", policy::level)?.unwrap_or(Level::Core))
    }

    fn threads(&self) -> Result<Option<u32>> {
        // The rest of OpenMP's list is for nested regions.
        let outermost = |list: &str| policy::threads(list.split(',').next().unwrap_or(list));
        match self.get("THREADS_PER_PROCESS", policy::threads)? {
            None => self.exactly("OMP_NUM_THREADS", outermost),
            found => Ok(found),
        }
    }
}

/// Completes the policy that was `given` from the variables, or takes all of it from them if it is
/// `mvapich`. Only then can they turn binding off, which gives `None`: beside a named policy,
/// `ENABLE_AFFINITY=0` is what keeps MVAPICH from binding the ranks again.
pub fn resolve(given: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Policy>> {
    let variables = Variables(variable);
    let (rule, threads) = if given.trim().eq_ignore_ascii_case("mvapich") {
        if variables.flag("ENABLE_AFFINITY")? == Some(false)
            || variables.flag("SUPPORT_DPM")? == Some(true)
        {
            return Ok(None);
        }
        (None, None)
    } else {
        let Policy { rule, threads } = given.parse().map_err(|why| anyhow!("bad policy: {why}"))?;
        (Some(rule), threads)
    };
    let rule = if let Some(map @ Rule::Map(_)) = rule {
        map
    } else if let Some(map) = variables.get("CPU_MAPPING", policy::map)? {
        map
    } else {
        match rule.map_or_else(|| variables.rule(), Ok)? {
            rule if given.contains(':') => rule,
            Rule::Scatter(_) => Rule::Scatter(variables.level()?),
            Rule::Bunch(_) => Rule::Bunch(variables.level()?),
            Rule::Compact(_) => {
                Rule::Compact(variables.get("PIVOT_CORE_ID", policy::pivot)?.unwrap_or(0))
            }
            rule => rule,
        }
    };
    let threads = if threads.is_some() { threads } else { variables.threads()? };
    Ok(Some(Policy { rule, threads }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Resolves `NAME=VALUE... GIVEN`.
    fn resolved(line: &str) -> Result<Option<Policy>> {
        let variable = |name: &str| {
            line.split(' ')
                .find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        resolve(line.rsplit(' ').next().unwrap(), &variable)
    }

    #[test]
    fn variables_fill_in_what_is_open() {
        for (line, expected) in [
            ("mvapich", "linear"),
            ("MVP_ENABLE_AFFINITY=1 mvapich", "spread"),
            ("MV2_CPU_BINDING_POLICY=hybrid OMP_NUM_THREADS=4,2 mvapich", "linear/4"),
            ("MVP_CPU_BINDING_POLICY=hybrid mvapich", "spread"),
            (
                "MV2_CPU_BINDING_POLICY=SCATTER MV2_CPU_BINDING_LEVEL=socket mvapich",
                "scatter:socket",
            ),
            ("MV2_CPU_BINDING_POLICY=scatter MVP_CPU_BINDING_POLICY=bunch mvapich", "bunch:core"),
            ("MV2_CPU_BINDING_POLICY=bunch MV2_HYBRID_BINDING_POLICY=numa mvapich", "bunch:core"),
            ("MV2_CPU_BINDING_LEVEL=numanode mvapich", "bunch:numanode"),
            ("MV2_HYBRID_BINDING_POLICY=scatter mvapich", "alternate"),
            ("MV2_HYBRID_BINDING_POLICY=compact MV2_PIVOT_CORE_ID=4 mvapich", "compact:4"),
            ("MV2_CPU_MAPPING=0:1 MV2_CPU_BINDING_POLICY=unread mvapich", "0:1"),
            ("MVP_CPU_MAPPING= MV2_CPU_MAPPING=2:3 scatter:socket", "2:3"),
            ("MV2_CPU_MAPPING=2:3 0:1", "0:1"),
            ("MVP_CPU_BINDING_LEVEL=socket MVP_CPU_BINDING_POLICY=bunch scatter", "scatter:socket"),
            ("MVP_CPU_BINDING_LEVEL=socket scatter:core", "scatter:core"),
            ("MV2_PIVOT_CORE_ID=4 compact:2", "compact:2"),
            ("MV2_THREADS_PER_PROCESS=2 OMP_NUM_THREADS=8 numa", "numa/2"),
            ("MV2_THREADS_PER_PROCESS=2 numa/3", "numa/3"),
            ("MV2_ENABLE_AFFINITY=0 spread", "spread"),
        ] {
            assert_eq!(resolved(line).unwrap().unwrap().to_string(), expected, "{line}");
        }
    }

    #[test]
    fn binding_is_turned_off() {
        assert_eq!(resolved("MV2_ENABLE_AFFINITY=0 MV2_CPU_MAPPING=0 mvapich").unwrap(), None);
        assert_eq!(resolved("MVP_SUPPORT_DPM=true mvapich").unwrap(), None);
    }

    #[test]
    fn a_bad_value_is_named_with_its_variable() {
        for (line, expected) in [
            ("MVP_CPU_BINDING_POLICY=far mvapich", "MVP_CPU_BINDING_POLICY: \"far\" is not one of"),
            ("MV2_CPU_MAPPING=3-1 bunch", "MV2_CPU_MAPPING: rank 0 of the map: the range 3-1"),
            ("OMP_NUM_THREADS=-1 bunch", "OMP_NUM_THREADS: \"-1\" is not a number of threads"),
            ("MV2_ENABLE_AFFINITY=maybe mvapich", "MV2_ENABLE_AFFINITY: \"maybe\""),
        ] {
            assert!(resolved(line).unwrap_err().to_string().contains(expected), "{line}");
        }
    }
}
