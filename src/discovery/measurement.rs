//! What the libraries said when last asked, and the file that remembers it.

use std::{fs, path::PathBuf, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tpud_core::topology::Shape;

use crate::{
    backend::{LibrarySource, Source, Survey},
    driver,
    host::environment::Changes,
    platform::{Failure, Platform},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub surveys: Vec<(LibrarySource, Survey)>,
    pub failures: Vec<Failure>,
    /// Of the TPU chips that this daemon manages.
    pub pairs: Vec<Option<Shape>>,
}

impl Measurement {
    /// One library at a time, since two may want the same chips. `first_only` stops at the first that answers.
    pub async fn take(libraries: &[LibrarySource], first_only: bool, variables: &Changes, deadline: Duration) -> Self {
        let mut this = Self::default();
        for library in libraries {
            tracing::debug!(%library, "loading");
            let source = Source::Library(library.clone());
            let survey = driver::survey(&source, variables, deadline).await;
            match survey.and_then(|survey| Platform::new(source, survey.clone()).map(|_| survey)) {
                Ok(survey) => this.surveys.push((library.clone(), survey)),
                Err(error) => this.failures.push(Failure { library: library.to_string(), reason: error.message }),
            }
            if first_only && !this.surveys.is_empty() {
                break;
            }
        }
        this
    }

    /// Why it lacks this platform.
    pub fn why_no(&self, platform: &str) -> String {
        if self.failures.is_empty() {
            return format!("no library provides the platform {platform}");
        }
        self.failures.iter().map(|it| format!("{}: {}", it.library, it.reason)).join("; ")
    }

    pub fn has_platform(&self, name: &str) -> bool {
        self.surveys.iter().any(|(_, survey)| survey.name.eq_ignore_ascii_case(name))
    }
}

/// Only ever a saving: a file that is missing, unreadable or made in other circumstances means measuring again.
pub struct Cache {
    pub path: PathBuf,
    /// All that a measurement depends on, tpud's version included.
    pub circumstances: String,
}

impl Cache {
    pub fn read(&self) -> Option<Measurement> {
        let (circumstances, measurement): (String, _) = serde_json::from_slice(&fs::read(&self.path).ok()?).ok()?;
        (circumstances == self.circumstances).then_some(measurement)
    }

    pub fn write(&self, measurement: &Measurement) {
        let json = serde_json::to_vec(&(&self.circumstances, measurement)).map_err(std::io::Error::from);
        if let Err(error) = json.and_then(|json| fs::write(&self.path, json)) {
            tracing::warn!(%error, path = %self.path.display(), "cannot keep the measured topology");
        }
    }
}
