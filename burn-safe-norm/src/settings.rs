//! What the layers' configs and checks have in common.

use std::fmt::Debug;
use std::path::Path;

use burn::config::{Config, ConfigError};
use burn::tensor::{DType, Tensor};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::Error;

/// The format version of a saved config. A config that Burn saved has none, and loads too.
const VERSION: u64 = 1;

/// Implements Burn's `Config`, and prints as JSON like Burn's configs.
macro_rules! saved_as_json {
    ($name:ident) => {
        impl burn::config::Config for $name {
            fn load<P: AsRef<std::path::Path>>(file: P) -> Result<Self, burn::config::ConfigError> {
                $crate::settings::load(file.as_ref())
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&burn::config::config_to_json(self))
            }
        }
    };
}
pub(crate) use saved_as_json;

/// Burn's own refuses a byte order mark, and calls a file in another encoding missing.
pub fn load<C: Config>(file: &Path) -> Result<C, ConfigError> {
    let (name, bytes) = (file.display(), std::fs::read(file));
    let bytes = bytes.map_err(|error| ConfigError::FileNotFound(format!("{name}: {error}")))?;
    match encoding_rs::UTF_8.decode_with_bom_removal(&bytes) {
        (text, false) => C::load_binary(text.as_bytes()),
        _ => Err(ConfigError::InvalidFormat(format!(
            "{name} is not in utf-8"
        ))),
    }
}

pub fn version() -> u64 {
    VERSION
}

pub fn epsilon() -> f64 {
    1e-5
}

pub fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match u64::deserialize(deserializer)? {
        VERSION => Ok(VERSION),
        other => Err(D::Error::custom(format!(
            "it has format version {other}, and this release of burn-safe-norm reads version \
             {VERSION}"
        ))),
    }
}

/// The type of a layer, as its errors name it.
#[derive(Clone, Copy)]
pub struct Kind(pub &'static str);

impl Kind {
    pub fn check(
        self,
        field: &'static str,
        value: impl Debug,
        valid: bool,
        expected: &'static str,
    ) -> Result<(), Error> {
        match valid {
            true => Ok(()),
            false => Err(Error::InvalidSetting {
                kind: self.0,
                field,
                value: format!("{value:?}"),
                expected,
            }),
        }
    }

    pub fn check_epsilon(self, epsilon: f64) -> Result<(), Error> {
        // A GPU treats subnormal numbers as zero.
        let positive = epsilon > 0.0 && (epsilon as f32).is_normal();
        self.check("epsilon", epsilon, positive, "positive and finite in f32")
    }

    /// Its type and its device.
    pub fn check_input<const D: usize>(
        self,
        input: &Tensor<D>,
        gamma: &Tensor<1>,
    ) -> Result<(), Error> {
        let (kind, dtype) = (self.0, input.dtype());
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            return Err(Error::Type { kind, dtype });
        }
        let [layer, input] = [gamma.device(), input.device()].map(|it| it.without_autodiff());
        if layer != input {
            let (layer, input) = (format!("{layer:?}"), format!("{input:?}"));
            return Err(Error::Device { kind, layer, input });
        }
        Ok(())
    }
}
