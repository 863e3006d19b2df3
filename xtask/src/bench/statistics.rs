//! Medians, and how far to trust them.

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

pub(super) fn median(values: &[f64]) -> f64 {
    let values = sorted(values);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

/// The 95% interval of the median, by order statistics. For few values it is their whole range.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a small index")]
fn interval(values: &[f64]) -> (f64, f64) {
    let (values, count) = (sorted(values), values.len() as f64);
    let outside = ((count / 2.0 - 0.98 * count.sqrt()).round() as usize).saturating_sub(1);
    (values[outside], values[values.len() - 1 - outside])
}

/// Each observed value less that of the bare run beside it.
pub(super) fn differences(observed: &[f64], bare: &[f64]) -> Vec<f64> {
    observed.iter().zip(bare).map(|(observed, bare)| observed - bare).collect()
}

/// By how many percent each observed time exceeds that of the bare run beside it.
pub(super) fn slowdowns(observed: &[f64], bare: &[f64]) -> Vec<f64> {
    observed.iter().zip(bare).map(|(observed, bare)| 100.0 * (observed / bare - 1.0)).collect()
}

/// How many times faster each run was than the bare run beside it, as "median [low, high]".
pub(super) fn speedup(times: &[f64], bare: &[f64]) -> String {
    let ratios: Vec<_> = bare.iter().zip(times).map(|(bare, time)| bare / time).collect();
    plain(&ratios, "").trim().into()
}

/// The same as [`spread`], for values that have no sign.
pub(super) fn plain(values: &[f64], unit: &str) -> String {
    spread(values, unit).replace('+', "")
}

/// "median [low, high] unit", or a dash if nothing was measured.
pub(super) fn spread(values: &[f64], unit: &str) -> String {
    if values.is_empty() {
        return "-".into();
    }
    let (low, high) = interval(values);
    format!("{:+.2} [{low:+.2}, {high:+.2}] {unit}", median(values))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_matches_the_binomial_table() {
        let ranks: Vec<_> = (1..=31).map(f64::from).collect();
        assert_eq!(spread(&ranks, "%"), "+16.00 [+10.00, +22.00] %");
        assert_eq!(spread(&[3.0, 1.0], "%"), "+2.00 [+1.00, +3.00] %");
    }
}
