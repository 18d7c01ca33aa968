//! Where libtpu may be, when nobody has said.

use std::{
    env,
    path::{Path, PathBuf},
};

use itertools::Itertools;

pub const FILE_NAME: &str = "libtpu.so";

/// What `--library` means: `None` for `self`, and otherwise what to hand to `dlopen`.
fn named(written: &Path) -> Option<PathBuf> {
    // `dlopen` would look for a bare name on the loader's path only, never in the working directory.
    let here = std::path::absolute(written).ok().filter(|path| path.exists());
    (written != Path::new("self")).then(|| here.unwrap_or_else(|| written.to_owned()))
}

/// What to hand to `dlopen` for each `--library` that is given or, if none is, for each place where libtpu may be.
pub fn paths(given: &[PathBuf]) -> Vec<Option<PathBuf>> {
    match given {
        [] => candidates().into_iter().map(Some).collect(),
        _ => given.iter().map(|written| named(written)).collect(),
    }
}

/// The libraries to try, best first. `TPU_LIBRARY_PATH` rules out the rest, as it does for libtpu's other users.
fn candidates() -> Vec<PathBuf> {
    match env::var_os("TPU_LIBRARY_PATH").filter(|path| !path.is_empty()) {
        Some(path) => vec![path.into()],
        None => [FILE_NAME.into()].into_iter().chain(wheels()).collect(),
    }
}

/// In words, for when nothing was found.
pub const PLACES: &str = "--library, TPU_LIBRARY_PATH, the loader's path, and libtpu wheels on PYTHONPATH, \
    in the active Python environment, beside each python3 on PATH, and in ~/.local";

/// Looks where pip installs, without running anyone's Python.
fn wheels() -> Vec<PathBuf> {
    let paths_in = |name| env::var_os(name).iter().flat_map(env::split_paths).collect_vec();
    let beside_pythons = (paths_in("PATH").into_iter())
        .filter(|folder| folder.join("python3").exists())
        .filter_map(|folder| Some(folder.parent()?.to_owned()));
    let prefixes = (paths_in("VIRTUAL_ENV").into_iter())
        .chain(paths_in("CONDA_PREFIX"))
        .chain(env::home_dir().map(|home| home.join(".local")))
        .chain(beside_pythons)
        .chain(["/usr/local".into()]);
    let site_folders = prefixes
        .flat_map(|prefix| prefix.join("lib").read_dir().into_iter().flatten().flatten())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"))
        .flat_map(|entry| ["site-packages", "dist-packages"].map(|site| entry.path().join(site)));
    (paths_in("PYTHONPATH").into_iter().chain(site_folders))
        .filter(|folder| folder.is_absolute())
        .filter_map(|folder| folder.join("libtpu").join(FILE_NAME).canonicalize().ok())
        .unique()
        .collect()
}
