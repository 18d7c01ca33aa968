//! Reads the TOML files that people write.

use std::{fmt::Display, fs, path::Path, str::FromStr};

use anyhow::Context;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

/// An error names the file and the line.
pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    toml::from_str(&text).with_context(|| path.display().to_string())
}

/// Reads a value as its flag is read, whether the file has it as a string or as a number.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(deserializer: D) -> Result<T, D::Error> {
    let written = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    written.parse().map_err(serde::de::Error::custom)
}
