//! Compiles `proto/` with protox, so that building needs no system `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const PUBLIC: [&str; 4] =
    ["tpud/v1/topology.proto", "tpud/v1/lease.proto", "tpud/v1/inventory.proto", "tpud/v1/context.proto"];
const INTERNAL: [&str; 3] = ["tpud/driver/v1/driver.proto", "tpud/peer/v1/peer.proto", "tpud/store/v1/store.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);

    let mut compiler = protox::Compiler::new(["proto"])?;
    // Source info carries the comments that `grpcurl describe` shows.
    compiler.include_imports(true).include_source_info(true).open_files(PUBLIC)?;
    fs::write(out_dir.join("public_descriptors.bin"), compiler.encode_file_descriptor_set())?;

    compiler.open_files(INTERNAL)?;
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    tonic_prost_build::configure()
        .btree_map(".")
        .bytes(".tpud.v1")
        .bytes(".tpud.peer.v1.JoinResponse.inventory")
        .codec_path("crate::wire::Codec")
        .compile_fds_with_config(compiler.file_descriptor_set(), config)?;
    Ok(())
}
