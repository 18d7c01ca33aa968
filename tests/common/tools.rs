//! Programs and libraries: installed by `scripts/install-tools`, or compiled here.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use parking_lot::Mutex;

/// For [`installed`].
pub const CPU_PLUGIN: &str = "plugin/xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so";

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn installed(path: &str) -> PathBuf {
    let tools = env::var_os("TPUD_TOOLS").map_or_else(|| repository().join(".tools"), PathBuf::from);
    let path = tools.join(path);
    assert!(path.exists(), "{} is missing; scripts/test and scripts/bench install what they need", path.display());
    path
}

/// With the plugin's own `pjrt_c_api.h` on the compiler's path.
fn compile_library(recipe: &str, output: &Path) {
    let mut command = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    command.current_dir(repository().join("tests/standins")).args(["-Wall", "-Werror", "-shared", "-fPIC"]);
    command.arg("-I").arg(installed("plugin/xla_plugins/xla_cpu_pjrt/include"));
    let compiled = command.args(recipe.split(' ')).arg("-o").arg(output).output().unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
}

/// A stand-in library, from a recipe of source files and defines such as `legacy.c -DOLDER`.
pub fn standin(recipe: &str) -> String {
    static BUILT: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(recipe.replace([' ', '.', '='], "_") + ".so");
    let mut built = BUILT.lock();
    if built.insert(recipe.to_owned()) {
        // Renamed into place, in case another process has the library loaded.
        let draft = path.with_extension(std::process::id().to_string());
        compile_library(recipe, &draft);
        fs::rename(draft, &path).unwrap();
    }
    path.display().to_string()
}
