//! Checks of settings.

use std::fmt::Debug;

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
