//! The scaler's log.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{StepReport, Warning};
use crate::notice::warn;

/// Remembers what has been said. Clones of a scaler share it, so that they do not repeat each other.
#[derive(Clone, Debug, Default)]
pub struct Journal(Arc<Mutex<Logged>>);

#[derive(Debug, Default)]
struct Logged {
    overflows: u64,
    bad_losses: u64,
    no_gradients: bool,
    warnings: Vec<Warning>,
    /// Warnings about the set-up, which no step's state shows.
    standing: Vec<(Warning, String)>,
}

impl Journal {
    fn lock(&self) -> MutexGuard<'_, Logged> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says it now, and in every report from here on.
    pub fn raise(&self, warning: Warning, message: String) {
        let mut logged = self.lock();
        if logged.standing.iter().all(|(_, said)| *said != message) {
            warn(&message);
            logged.warnings.push(warning);
            logged.standing.push((warning, message));
        }
    }

    pub fn standing(&self) -> Vec<(Warning, String)> {
        self.lock().standing.clone()
    }

    pub fn note(&self, report: &StepReport) {
        let mut logged = self.lock();
        let steps = report.applied_steps() + report.skipped_steps();

        if has_doubled(&mut logged.overflows, report.overflow_steps()) {
            let (skipped, scale) = (logged.overflows, report.scale());
            log::info!(
                "skipped {skipped} of {steps} steps for overflow; the loss scale is {scale}"
            );
        }
        if has_doubled(&mut logged.bad_losses, report.bad_loss_steps()) {
            let skipped = logged.bad_losses;
            warn(&format!(
                "skipped {skipped} of {steps} steps because the loss was not finite"
            ));
        }
        if report.no_gradients && !std::mem::replace(&mut logged.no_gradients, true) {
            warn(
                "a step had no gradients and did nothing. Check that the module is not frozen, is \
                 on an autodiff device, and is the one that the loss was computed with",
            );
        }
        for (warning, message) in report.explained() {
            if !logged.warnings.contains(&warning) {
                logged.warnings.push(warning);
                warn(&message);
            }
        }
    }
}

/// A count is logged each time it doubles, so a million skips make twenty lines.
fn has_doubled(logged: &mut u64, count: u64) -> bool {
    let doubled = count > 0 && count >= 2 * *logged;
    if doubled {
        *logged = count;
    }
    doubled
}
