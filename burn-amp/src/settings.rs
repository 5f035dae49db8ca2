//! What the configs have in common.

use std::cell::Cell;
use std::fmt::Debug;
use std::path::Path;

use burn::config::{Config, ConfigError};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, Result};

/// Declares a config: private fields with defaults, a `with_` method for each, and serde.
///
/// Unlike `#[derive(Config)]` it fills in missing fields, so that a saved config still loads once
/// there are more settings, and it refuses unknown ones, so that a typo is not ignored.
macro_rules! config {
    (
        $(#[$doc:meta])*
        $name:ident {
            $($(#[$field_doc:meta])* $field:ident, $setter:ident: $type:ty = $default:expr,)*
        }
        $(since $version:literal {
            $($(#[$new_doc:meta])* $new:ident, $new_setter:ident: $new_type:ty,)*
        })?
        $(and $list:ident: $item:ty)?
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            version: $crate::settings::Version<$($version)?>,
            $($field: $type,)*
            $($list: Vec<$item>,)?
            $($(#[serde(deserialize_with = "crate::settings::since::<2, _, _>")] $new: $new_type,)*)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    version: $crate::settings::Version,
                    $($field: $default,)*
                    $($list: Vec::new(),)?
                    $($($new: Default::default(),)*)?
                }
            }
        }

        $crate::settings::saved_as_json!($name);

        impl $name {
            /// The default settings.
            pub fn new() -> Self {
                Self::default()
            }

            $(
                $(#[$field_doc])*
                #[must_use]
                pub fn $setter(mut self, $field: $type) -> Self {
                    self.$field = $field;
                    self
                }
            )*

            $($(
                $(#[$new_doc])*
                #[must_use]
                pub fn $new_setter(mut self, $new: $new_type) -> Self {
                    self.$new = $new;
                    self
                }
            )*)?
        }
    };
}
pub(crate) use config;

/// Implements Burn's `Config`.
macro_rules! saved_as_json {
    ($name:ident) => {
        impl burn::config::Config for $name {
            fn load<P: AsRef<std::path::Path>>(file: P) -> Result<Self, burn::config::ConfigError> {
                $crate::settings::load(file.as_ref())
            }
        }
    };
}
pub(crate) use saved_as_json;

/// Burn's own `load` refuses a byte order mark, and calls a file in another encoding missing.
pub fn load<C: Config>(path: &Path) -> Result<C, ConfigError> {
    let unreadable = |error| ConfigError::FileNotFound(format!("{}: {error}", path.display()));
    let bytes = std::fs::read(path).map_err(unreadable)?;
    match encoding_rs::UTF_8.decode_with_bom_removal(&bytes) {
        (text, false) => C::load_binary(text.as_bytes()),
        _ => Err(ConfigError::InvalidFormat(format!(
            "{} is not in utf-8",
            path.display()
        ))),
    }
}

/// The version of a format whose newest is `N`. That is written, and any up to it is read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Version<const N: u64 = 1>;

thread_local! {
    /// The version that this thread has read last.
    static READING: Cell<u64> = const { Cell::new(0) };
}

/// Whether a format whose `newest` version is this can be read in version `number`.
pub fn accept_version(number: u64, newest: u64) -> Result<u64, String> {
    if (1..=newest).contains(&number) {
        return Ok(number);
    }
    Err(format!(
        "it has format version {number}, and this release of burn-amp reads up to version {newest}"
    ))
}

impl<const N: u64> Serialize for Version<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        N.serialize(serializer)
    }
}

impl<'de, const N: u64> Deserialize<'de> for Version<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        READING.set(accept_version(u64::deserialize(deserializer)?, N).map_err(D::Error::custom)?);
        Ok(Self)
    }
}

/// Reads a field that versions before `N` lack. A format without names, such as postcard, asks for every field, and
/// only the version before it tells whether it is there.
pub fn since<'de, const N: u64, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    match deserializer.is_human_readable() || READING.get() >= N {
        true => T::deserialize(deserializer),
        false => Ok(T::default()),
    }
}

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
