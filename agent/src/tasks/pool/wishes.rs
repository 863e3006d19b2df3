//! The sizes that a user asks for.

use super::Pool;
use anyhow::{Context, Result, anyhow, ensure};
use ballast_common::units::Nanos;
use itertools::Itertools;

/// How long a user is kept waiting for a task's first call of `dtg_task_adapt`.
const PATIENCE: Nanos = Nanos::millis(5000);

impl Pool<'_> {
    /// Asks for a task to have `wanted` ranks, or leaves that to the pool again.
    pub(crate) fn wish(&mut self, name: &str, wanted: Option<u32>) -> Result<()> {
        let tenants = self.gangs.values().flat_map(|it| it.tenants.iter().zip(it.claims()));
        let others: u32 = tenants
            .filter(|it| it.0.account.name != name)
            .map(|(it, claim)| it.wish.unwrap_or(claim.least()))
            .sum();
        let tenants = self
            .gangs
            .values_mut()
            .flat_map(|it| it.tenants.iter_mut().zip(std::iter::repeat(it.is_fixed)));
        let (tenant, is_fixed) = tenants
            .into_iter()
            .find(|it| it.0.account.name == name)
            .context("it is not running")?;
        if let Some(wanted) = wanted {
            ensure!(
                !is_fixed,
                "it is ending, or is coupled with tasks that do not adapt in step with it"
            );
            ensure!(
                tenant.hints.sizes().contains(&wanted),
                "its hints allow the sizes {}",
                tenant.hints.sizes().take(8).join(", ")
            );
            let most = self.seats.len().saturating_sub(others as usize);
            ensure!(
                wanted as usize <= most,
                "the pool has {} ranks, and the other tasks need {others}",
                self.seats.len()
            );
        }
        tenant.wish = wanted;
        Ok(())
    }

    /// What has come of a wish that was made `age` ago, unless it is still worth waiting for.
    pub(crate) fn verdict(&self, name: &str, wanted: u32, age: Nanos) -> Option<Result<()>> {
        let mut all =
            self.gangs.values().flat_map(|gang| gang.tenants.iter().map(move |it| (gang, it)));
        let why = match all.find(|it| it.1.account.name == name) {
            None => "it has ended",
            Some((_, it)) if it.account.sizes.last() == Some(&wanted) => return Some(Ok(())),
            Some((_, it)) if it.wish != Some(wanted) => "another size was asked for since",
            Some((gang, _)) if gang.is_fixed => {
                "it is ending, or is coupled with tasks that do not adapt in step with it"
            }
            Some((gang, _)) if age > PATIENCE && !gang.is_malleable() => {
                "it waits for a first call of dtg_task_adapt, and will be resized then"
            }
            Some(_) => return None,
        };
        Some(Err(anyhow!("task {name:?} does not have {wanted} ranks: {why}")))
    }
}
