//! The programs and libraries that tests use.

use std::{env, path::Path, sync::LazyLock};

pub use crate::common::tools::*;

/// The binary under test. `TPUD_BINARY` names another, to see how a release fares in today's tests.
pub fn binary() -> &'static str {
    static BINARY: LazyLock<String> =
        LazyLock::new(|| env::var("TPUD_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_tpud").to_owned()));
    &BINARY
}

pub fn cpu_plugin() -> String {
    installed(CPU_PLUGIN).display().to_string()
}

pub fn grpcurl() -> tokio::process::Command {
    tokio::process::Command::new(installed("conda/bin/grpcurl"))
}

pub fn path_with_tpud() -> String {
    let build = Path::new(binary()).parent().unwrap();
    let conda = installed("conda/bin");
    format!("{}:/usr/sbin:/usr/bin:/sbin:/bin:{}", build.display(), conda.display())
}
