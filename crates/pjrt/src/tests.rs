//! Has the C compiler compare our structs with the header that comes with XLA's CPU plugin.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::*;

/// Ours follow a later version, which has added these at the ends of their structs.
const NEWER_FIELDS: [&str; 4] = [
    "peak_allocated_bytes",
    "peak_allocated_bytes_is_set",
    "multi_slice_config",
    "use_major_to_minor_data_layout_for_callbacks",
];

pub struct StructLayout {
    pub name: &'static str,
    /// For a function's arguments: the function, and its slot in the table.
    pub function: Option<(&'static str, usize)>,
    /// Name, offset and size.
    pub fields: Vec<(&'static str, usize, usize)>,
}

/// As conditions in C.
fn claims_about(StructLayout { name, function, fields }: StructLayout) -> Vec<String> {
    let end = fields.last().map_or(size_of::<[usize; 2]>(), |(_, offset, size)| offset + size);
    let mut claims = vec![format!("{name}_STRUCT_SIZE <= {end}")];
    if let Some((function, slot)) = function {
        let offset = size_of::<PJRT_Api>() + slot * size_of::<Function>();
        claims.push(format!("offsetof(PJRT_Api, {function}) == {offset}"));
    }
    for (field, offset, size) in fields.iter().filter(|(field, ..)| !NEWER_FIELDS.contains(field)) {
        claims.push(format!("offsetof({name}, {field}) == {offset} && sizeof((({name} *)0)->{field}) == {size}"));
    }
    claims
}

#[test]
fn layouts_match_the_header() {
    let structs = [
        buffer_structs(),
        client_structs(),
        device_structs(),
        event_structs(),
        executable_structs(),
        execute_structs(),
    ];
    let claims = structs.into_iter().flatten().flat_map(claims_about);
    let assertions: String = claims.map(|claim| format!("_Static_assert({claim}, \"\");\n")).collect();
    assert!(assertions.lines().count() > 90);

    let in_repository = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.tools");
    let tools = env::var_os("TPUD_TOOLS").map_or_else(in_repository, PathBuf::from);
    let header = tools.join("plugin/xla_plugins/xla_cpu_pjrt/include/pjrt_c_api.h");
    let mut command = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    command.arg("-include").arg(header).args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped());
    let mut compiler = command.spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(assertions.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
