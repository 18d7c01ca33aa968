//! Reads the TOML files that people write.

use std::{fs, path::Path};

use anyhow::Context;
use serde::de::DeserializeOwned;

/// An error names the file and the line.
pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    toml::from_str(&text).with_context(|| path.display().to_string())
}
