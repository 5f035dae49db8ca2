//! Checks of settings, and their comparison with those of an earlier run.

use std::collections::BTreeMap;
use std::fmt::Debug;

use serde::Serialize;
use serde_json::Value;

use crate::error::{Error, Result};

/// `value` if `valid` holds for it. Write `valid` so that NaN fails it.
pub fn checked<T: Debug + Copy>(
    field: &'static str,
    value: T,
    expected: &'static str,
    valid: impl FnOnce(T) -> bool,
) -> Result<T> {
    if valid(value) {
        return Ok(value);
    }
    Err(Error::InvalidSetting {
        field,
        value: format!("{value:?}"),
        expected,
    })
}

/// A GPU treats subnormal numbers as zero, so they do not count.
pub fn positive(field: &'static str, value: f32) -> Result<f32> {
    let valid = |value: f32| value > 0.0 && value.is_normal();
    checked(field, value, "positive and finite", valid)
}

/// Each setting's name, and its value as text.
pub type Listed = BTreeMap<String, String>;

pub fn listed(config: &impl Serialize) -> Listed {
    // Through text, so that an f32 keeps its shortest digits.
    let text = serde_json::to_string(config).unwrap_or_default();
    let mut fields: BTreeMap<String, Value> = serde_json::from_str(&text).unwrap_or_default();
    fields.remove("version");
    let text = |(name, value): (String, Value)| (name, value.to_string().replace("null", "None"));
    fields.into_iter().map(text).collect()
}

/// A few words for each of the `saved` settings that is another `now`.
pub fn changes(saved: &Listed, now: &Listed) -> Vec<String> {
    let change = |(name, was): (&String, &String)| {
        let is = now.get(name).filter(|is| *is != was)?;
        Some(format!("`{name}` was {was} and is {is}"))
    };
    saved.iter().filter_map(change).collect()
}
