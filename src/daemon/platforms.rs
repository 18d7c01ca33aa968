//! Loads the platforms that the settings ask for.

use std::sync::Arc;

use anyhow::{Context, bail};
use itertools::Itertools;

use super::Config;
use crate::{
    backend::{self, LibrarySource, Source},
    driver,
    error::Result,
    host::environment::Variables,
    platform::{Failure, Platform, Registry, search},
};

/// Every platform that answered, and the one to lease.
pub async fn load(config: &Config) -> anyhow::Result<(Registry, Arc<Platform>)> {
    let mut registry = Registry::default();
    let searching = config.library.is_empty() && config.simulate.is_none();
    let paths = match searching {
        true => search::candidates().into_iter().map(Some).collect_vec(),
        false => config.library.iter().map(|written| search::named(written)).collect(),
    };
    // One at a time, since two libraries may want the same chips.
    for path in paths {
        let library = LibrarySource { path, abi: config.abi, options: config.plugin_option.clone() };
        match survey(config, library.clone()).await.and_then(|platform| registry.register(platform)) {
            Ok(()) if searching => break,
            Ok(()) => {}
            Err(error) => registry.failures.push(Failure { library: library.to_string(), reason: error.message }),
        }
    }
    if let Some(slice) = config.simulate {
        let source = Source::Simulator { slice, host_id: config.host.unwrap_or(0) };
        let survey = backend::load(&source)?.survey()?;
        registry.register(Platform { plays_every_host: config.host.is_none(), ..Platform::new(source, survey)? })?;
    }

    if registry.platforms.is_empty() {
        let tried =
            registry.failures.iter().map(|Failure { library, reason }| format!("\n  {library}: {reason}")).join("");
        let places = if searching { format!("\nLooked at {}.", search::PLACES) } else { String::new() };
        bail!("no usable platform. Tried:{tried}{places}\nTo try tpud without a TPU: tpud serve --simulate v4-8");
    }
    for Failure { library, reason } in &registry.failures {
        tracing::warn!(library, reason, "library not usable");
    }
    let leased = match &config.platform {
        Some(name) => registry.named(name),
        None => registry.default_platform(),
    };
    let leased = leased.context("cannot tell which platform to lease (--platform)")?.clone();
    Ok((registry, leased))
}

async fn survey(config: &Config, library: LibrarySource) -> Result<Platform> {
    tracing::debug!(%library, "loading");
    let source = Source::Library(library);
    let survey = driver::survey(&source, &Variables::new(), config.library_timeout()).await?;
    let platform = Platform::new(source, survey)?;
    Ok(Platform { pair_shape: config.pair_shape.unwrap_or(platform.pair_shape), ..platform })
}
