//! What a malleable task says of the sizes that suit it. Values are read as data, never evaluated.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// The most ranks in a pool.
pub const MAX_RANKS: u32 = 16_384;

/// One task's hints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hints {
    least: u32,
    most: u32,
    /// Sizes lie so far apart, from the least on.
    step: u32,
    is_power_of_two: bool,
    /// Spare ranks go to the highest first.
    pub priority: i32,
    /// Amdahl's serial and parallel times, in any unit.
    times: [Option<f64>; 2],
}

impl Default for Hints {
    fn default() -> Self {
        Self {
            least: 1,
            most: MAX_RANKS,
            step: 1,
            is_power_of_two: false,
            priority: 0,
            times: [None; 2],
        }
    }
}

impl Hints {
    /// Takes one in, and says whether `key` is a hint at all. After an error nothing has changed.
    pub fn set(&mut self, key: &str, value: &str) -> Result<bool> {
        let mut next = self.clone();
        let is_hint = next
            .take(key, value.trim())
            .with_context(|| format!("hint {key} cannot be {value:?}"))?;
        *self = next;
        Ok(is_hint)
    }

    fn take(&mut self, key: &str, value: &str) -> Result<bool> {
        let number =
            || value.parse().ok().filter(|it| *it > 0).context("it is a whole number from 1 on");
        let time = || {
            value.parse().ok().filter(|it: &f64| (0.0..1e30).contains(it)).context("it is a time")
        };
        match (key, value) {
            ("num_min", _) => self.least = number()?,
            ("num_max", "-1") => self.most = MAX_RANKS,
            ("num_max", _) => self.most = number()?.min(MAX_RANKS),
            ("num_delta_add" | "num_delta_sub", "-1") => {}
            ("num_delta_add" | "num_delta_sub", "DOUBLE" | "HALF")
            | ("power_of_two", "true" | "True" | "1") => self.is_power_of_two = true,
            ("step" | "num_delta_add" | "num_delta_sub", _) => self.step = number()?,
            ("power_of_two", "false" | "False" | "0") => self.is_power_of_two = false,
            ("power_of_two", _) => bail!("it is true or false"),
            ("priority", _) => self.priority = value.parse()?,
            ("t_s", _) => self.times[0] = Some(time()?),
            ("t_p", _) => self.times[1] = Some(time()?),
            ("model_params" | "input_pset_model_params_0", _) => {
                for item in value.split(',').filter(|it| !it.trim().is_empty()) {
                    let mut parts = item.split(':').map(str::trim);
                    let (name, value) = parts
                        .next()
                        .zip(parts.next())
                        .context("it is a list of NAME:VALUE:TYPE")?;
                    if ["t_s", "t_p"].contains(&name) {
                        self.take(name, value)?;
                    }
                }
            }
            ("output_space_generator", _) => {
                let inner = value
                    .strip_prefix("partial(")
                    .and_then(|it| it.strip_suffix(')'))
                    .unwrap_or(value);
                for (index, item) in inner.split(',').map(str::trim).enumerate() {
                    let is_known = match item.split_once('=') {
                        Some((name, value)) if name.trim() != key => {
                            self.take(name.trim(), value.trim().trim_matches(['\'', '"']))?
                        }
                        _ => index == 0 && item.chars().all(|it| it.is_alphanumeric() || it == '_'),
                    };
                    ensure!(
                        is_known,
                        "only partial(NAME, HINT=VALUE, …) is understood, and not {item:?}"
                    );
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// The sizes that they allow, from the smallest up.
    pub fn sizes(&self) -> impl Iterator<Item = u32> + Clone + use<> {
        let is_any = !self.is_power_of_two;
        (self.least..=self.most)
            .step_by(self.step as usize)
            .filter(move |it| is_any || it.is_power_of_two())
    }

    /// The first of those.
    pub fn smallest(&self) -> Option<u32> {
        self.sizes().next()
    }

    /// The share of its work on one rank that more ranks do not shorten, if both times are given.
    pub fn serial_share(&self) -> Option<f64> {
        let (serial, parallel) = self.times[0].zip(self.times[1])?;
        (serial + parallel > 0.0).then(|| serial / (serial + parallel))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(given: &[(&str, &str)]) -> Result<Vec<u32>> {
        let mut hints = Hints::default();
        given.iter().try_for_each(|(key, value)| hints.set(key, value).map(drop))?;
        Ok(hints.sizes().take(4).collect())
    }

    #[test]
    fn hints_narrow_the_sizes() {
        assert_eq!(
            sizes(&[("num_min", "2"), ("step", " 3"), ("num_max", "9")]).unwrap(),
            [2, 5, 8]
        );
        let generator = "partial(output_space_generator_replace, num_min=3, power_of_two=True)";
        assert_eq!(
            sizes(&[("output_space_generator", generator), ("mine", "x")]).unwrap(),
            [4, 8, 16, 32]
        );
        let mut hints = Hints::default();
        hints.set("model_params", "t_s:1:float, t_p:3:float").unwrap();
        assert_eq!(hints.serial_share(), Some(0.25));
    }

    #[test]
    fn an_expression_is_refused() {
        for (key, value) in [
            ("num_max", "2+2"),
            ("step", "0"),
            ("t_s", "nan"),
            ("output_space_generator", "partial(f, print(1))"),
        ] {
            assert!(sizes(&[(key, value)]).unwrap_err().to_string().contains(key));
        }
    }
}
