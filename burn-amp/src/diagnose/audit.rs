//! Where half differs from f32 by more than rounding.

use std::collections::BTreeMap;
use std::fmt;

use super::note::{Account, Event, Note, Pass, Summary, percent};
use crate::notice::abridged;

/// A gradient is measured against this share of the largest one, if it is smaller. One that is zero in theory,
/// such as that of a key's bias, is only rounding.
const NEGLIGIBLE: f64 = 1e-3;

/// Terms that cancel are blamed only for a gradient that is this many times larger than that, and twice as wrong as it may be.
const SUBSTANTIAL: f64 = 30.0;

/// What [`MixedPrecision::audit`](crate::MixedPrecision::audit) has found.
#[derive(Clone, Debug)]
pub struct Audit {
    findings: Vec<Finding>,
}

/// An operation that spoils the loss or gradients. It prints as a few sentences, with what to do.
#[derive(Clone, Debug)]
pub struct Finding {
    account: Account,
    loss: Option<f32>,
    /// With their errors, the worst first.
    gradients: Vec<(String, f32)>,
}

impl Audit {
    /// `summaries` has the loss's, and then that of the gradient of each of `paths`.
    pub(crate) fn new(
        summaries: Vec<Summary>,
        paths: &[String],
        tolerance: f32,
        account: impl Fn(Note) -> Account,
    ) -> Self {
        let norms = summaries.iter().skip(1).map(|summary| summary.norm);
        let floor = NEGLIGIBLE * norms.fold(0.0, f64::max);
        let mut findings = BTreeMap::new();
        let paths = [None].into_iter().chain(paths.iter().map(Some));
        for (summary, path) in summaries.into_iter().zip(paths) {
            let size = summary.norm.max(path.map_or(0.0, |_| floor));
            let is_substantial = path.is_some() && summary.norm >= SUBSTANTIAL * floor;
            let limit = |suspect: &Note| match suspect.event {
                Event::Cancelled if is_substantial => 2.0 * tolerance,
                Event::Cancelled => f32::INFINITY,
                _ => tolerance,
            };
            let (note, error) = match (summary.fault, summary.suspect, (summary.gap / size) as f32)
            {
                (Some(fault), ..) => (fault, f32::INFINITY),
                (_, Some(suspect), error) if error > limit(&suspect) => (suspect, error),
                _ => continue,
            };
            let finding = findings.entry(note.order).or_insert_with(|| Finding {
                account: account(note),
                loss: None,
                gradients: Vec::new(),
            });
            match path {
                None => finding.loss = Some(error),
                Some(path) => finding.gradients.push((path.clone(), error)),
            }
        }
        let mut findings: Vec<_> = findings.into_values().collect();
        for finding in &mut findings {
            finding.gradients.sort_by(|a, b| b.1.total_cmp(&a.1));
        }
        Self { findings }
    }

    /// In the order in which their operations ran. It is empty when all is well.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }
}

impl Finding {
    /// The pass that the operation is in.
    pub fn pass(&self) -> Pass {
        self.account.note.pass
    }

    /// Its name in Burn's backend traits, without `float_`.
    pub fn operation(&self) -> &str {
        self.account.operation()
    }

    /// The path of the parameter that it reads, or else of the nearest one before it.
    pub fn parameter(&self) -> Option<&str> {
        self.account.path.as_deref()
    }

    /// The paths of the parameters whose gradients it spoils, the worst first.
    pub fn gradients(&self) -> impl Iterator<Item = &str> {
        self.gradients.iter().map(|(path, _)| path.as_str())
    }

    /// How far the worst of those and the loss is from f32's, relative to its norm. It is infinite for one that is not finite.
    pub fn error(&self) -> f32 {
        let errors = self.gradients.iter().map(|(_, error)| *error);
        errors.chain(self.loss).fold(0.0, f32::max)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = |error: f32| match error.is_finite() {
            true => format!("{} off f32's", percent(error)),
            false => "not finite".to_owned(),
        };
        let of_loss = |error| format!("the loss is {}", state(error));
        let of_worst = |(path, error): &_| format!("the gradient of {path} is {}", state(*error));
        let effects = [self.loss.map(of_loss), self.gradients.first().map(of_worst)];
        let mut effects = Vec::from_iter(effects.into_iter().flatten()).join(", and ");
        if let others @ [_, ..] = &self.gradients().skip(1).collect::<Vec<_>>()[..] {
            effects += &format!(" (also wrong: {})", abridged(others));
        }
        write!(f, "{}: {effects}. Cause: {}", self.pass(), self.account)
    }
}
