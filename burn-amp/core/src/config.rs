//! The one style of config: `new`, a `with_` method for each setting, and a saved form that has a version.

use std::cell::Cell;
use std::path::Path;

use burn::config::{Config, ConfigError};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Declares a config. The arguments of `new` follow its name, and every other field has a default. A field that came with a
/// later version of the format says so with `since`. Formats without names go by the order of the fields, so never change that.
///
/// Unlike `#[derive(Config)]` it fills in missing fields, so that a saved config still loads once there are more settings,
/// and it refuses unknown ones, so that a typo is not ignored.
#[macro_export]
macro_rules! config {
    (
        $(#[$doc:meta])*
        $name:ident($($argument:ident: $argument_type:ty),*) $(version $version:literal)? {
            $($(#[doc = $field_doc:literal])* $vis:vis $field:ident: $type:ty
                $(= $default:expr $(=> $setter:ident)?)? $(; since $since:literal)?,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, serde::Serialize)]
        #[non_exhaustive]
        pub struct $name {
            $(version: $crate::config::Version<$version>,)?
            $($(#[doc = $field_doc])* $vis $field: $type,)*
        }

        impl $name {
            /// The default settings.
            pub fn new($($argument: $argument_type),*) -> Self {
                Self {
                    $(version: $crate::config::Version::<$version>,)?
                    $($field $(: $default)?,)*
                }
            }

            $($crate::config!(@setter [$(#[doc = $field_doc])*] $field: $type, $($($setter)?)?);)*
        }

        $crate::config!(@default $name $($argument)*);
        $crate::saved_as_json!($name);

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                #[derive(serde::Deserialize)]
                #[serde(deny_unknown_fields)]
                struct Settings {
                    $(#[serde(default)] version: $crate::config::Version<$version>,)?
                    $(#[serde(default)] $field: $crate::config::Field<$type $(, $since)?>,)*
                }
                let saved = Settings::deserialize(deserializer)?;
                let missing = <D::Error as serde::de::Error>::missing_field;
                Ok(Self {
                    $(version: saved.version as $crate::config::Version<$version>,)?
                    $($field: saved.$field.0$(.or_else(|| Some($default)))?.ok_or_else(|| missing(stringify!($field)))?,)*
                })
            }
        }
    };
    (@setter $docs:tt $field:ident: $type:ty,) => {};
    (@setter [$($doc:tt)*] $field:ident: $type:ty, $setter:ident) => {
        $($doc)*
        #[must_use]
        pub fn $setter(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    };
    (@default $name:ident) => {
        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }
    };
    (@default $name:ident $($argument:ident)+) => {};
}

/// Implements Burn's `Config`, and prints as JSON like Burn's configs.
#[macro_export]
macro_rules! saved_as_json {
    ($name:ident) => {
        impl burn::config::Config for $name {
            fn load<P: AsRef<std::path::Path>>(file: P) -> Result<Self, burn::config::ConfigError> {
                $crate::config::load(file.as_ref())
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&burn::config::config_to_json(self))
            }
        }
    };
}

/// Burn's own `load` refuses a byte order mark, and calls a file in another encoding missing.
pub fn load<C: Config>(path: &Path) -> Result<C, ConfigError> {
    let name = path.display();
    let unreadable = |error| ConfigError::FileNotFound(format!("{name}: {error}"));
    let bytes = std::fs::read(path).map_err(unreadable)?;
    let (text, is_malformed) = encoding_rs::UTF_8.decode_with_bom_removal(&bytes);
    let refusal = || {
        Err(ConfigError::InvalidFormat(format!(
            "{name} is not in utf-8"
        )))
    };
    if is_malformed {
        return refusal();
    }
    C::load_binary(text.as_bytes())
}

/// The version of a format whose newest is `N`. That one is written, and any up to it is read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Version<const N: u64>;

thread_local! {
    /// The version that this thread has read last.
    static READING: Cell<u64> = const { Cell::new(0) };
}

/// Whether a format whose `newest` version is this can be read in version `number`.
pub fn accept_version(number: u64, newest: u64) -> Result<u64, String> {
    match (1..=newest).contains(&number) {
        true => Ok(number),
        false => Err(format!(
            "it has format version {number}, and this release reads up to version {newest}"
        )),
    }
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

/// A field as it was saved, if it was. A format without names, such as postcard, asks for every field, and only the
/// version before it tells whether it is there.
pub struct Field<T, const SINCE: u64 = 0>(pub Option<T>);

impl<T, const SINCE: u64> Default for Field<T, SINCE> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'de, T: Deserialize<'de>, const SINCE: u64> Deserialize<'de> for Field<T, SINCE> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let is_there = deserializer.is_human_readable() || READING.get() >= SINCE;
        let value = is_there.then(|| T::deserialize(deserializer));
        value.transpose().map(Self)
    }
}

/// Reads a field of a record that versions before `N` lack.
pub fn since<'de, const N: u64, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Field::<T, N>::deserialize(deserializer).map(|field| field.0.unwrap_or_default())
}
