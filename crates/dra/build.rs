//! Compiles the two services that the kubelet calls.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["registration.proto", "dra.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_client(false).compile_fds(files)?)
}
