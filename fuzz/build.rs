//! Compiles the C tests' random calls.

fn main() {
    let source = "../crates/capi/tests/random.c";
    println!("cargo::rerun-if-changed={source}");
    cc::Build::new().file(source).include("../crates/capi/include").compile("random_calls");
}
