//! Every figure in `docs/figures.md`. `scripts/bench` installs the peers and runs this.

#![allow(clippy::unwrap_used)]

// `compute` drives the plugin in this process just as a driver process does, to see what tpud adds.
#[allow(dead_code, unused_imports, reason = "the daemon uses the rest")]
#[path = "../../src/backend/mod.rs"]
mod backend;
#[path = "../../tests/common/mod.rs"]
mod common;
mod compute;
mod crowd;
mod durable;
mod footprint;
mod history;
mod kubernetes;
mod placement;
mod queries;
mod remote;
mod renewals;
mod run;
mod slice;
mod soak;
mod support;
mod surface;
mod sweep;

use std::path::Path;

use futures_util::{FutureExt, future::LocalBoxFuture};

type Suite = fn() -> LocalBoxFuture<'static, ()>;

const SUITES: &[(&str, Suite)] = &[
    ("durable", || durable::run().boxed_local()),
    ("run", || run::run().boxed_local()),
    ("sweep", || sweep::run().boxed_local()),
    ("history", || history::run().boxed_local()),
    ("hook", || run::hook().boxed_local()),
    ("kubernetes", || kubernetes::run().boxed_local()),
    ("footprint", || footprint::run().boxed_local()),
    ("queries", || queries::run().boxed_local()),
    ("placement", || placement::run().boxed_local()),
    ("compute", || compute::run().boxed_local()),
    ("remote", || remote::run().boxed_local()),
    ("renewals", || renewals::run().boxed_local()),
    ("crowd", || crowd::run().boxed_local()),
    ("slice", || slice::run().boxed_local()),
    ("surface", || surface::run().boxed_local()),
    ("soak", || soak::run().boxed_local()),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if let [role, address, socket, credentials @ ..] = &wanted[..]
        && role == support::bare::ROLE
    {
        return support::bare::serve(address, socket, credentials.first().map(Path::new));
    }
    let names = || SUITES.iter().map(|(name, _)| *name);
    for name in &wanted {
        assert!(names().any(|known| known == name), "no suite {name}; there are {:?}", names().collect::<Vec<_>>());
    }
    // One thread for all callers, so that the server under test has a core.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let is_wanted = |name: &str| if wanted.is_empty() { name != "soak" } else { wanted.iter().any(|it| it == name) };
    for (name, suite) in SUITES.iter().filter(|(name, _)| is_wanted(name)) {
        println!("\n## {name}");
        tokio::task::LocalSet::new().block_on(&runtime, suite());
    }
}
