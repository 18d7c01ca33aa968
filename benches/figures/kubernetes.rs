//! The DRA driver, on the Kubernetes that the Python tests start.

use std::process::Command;

use crate::support::installed;

pub async fn run() {
    let mut python = Command::new(installed("venv/bin/python"));
    python.args(["-m", "benchmarks.dra"]).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/python"));
    assert!(
        python
            .env("PYTHONPATH", "src:tests")
            .env("TPUD_BINARY", env!("CARGO_BIN_EXE_tpud"))
            .status()
            .unwrap()
            .success()
    );
}
