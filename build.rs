//! Assembles the `.S` kernels of the target's architecture. Where no assembler can, their rows stay unbuilt.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// Each assembly file with its `target_arch`. Once `name.S` is assembled, the library sees `cfg(assembled = "name")`.
const SOURCES: &[(&str, &str)] = &[("aarch64", "arm64/a53_f32.S")];

/// The leading fields of `Job`, a word each. Assembly gets their offsets as `JOB_DEPTH` and so on.
const JOB_FIELDS: &[&str] =
    &["depth", "features", "tokens", "weight_stride", "activation_stride", "sum_stride", "accumulate"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // With the version in each symbol, two versions of the library can link into one program.
    let prefix = format!("millstone_{}_", variable("CARGO_PKG_VERSION").replace(['.', '-', '+'], "_"));
    println!("cargo::rustc-env=MILLSTONE_SYMBOL_PREFIX={prefix}");

    println!("cargo::rustc-check-cfg=cfg(unoptimized)");
    if variable("OPT_LEVEL") == "0" {
        println!("cargo::rustc-cfg=unoptimized");
    }

    let mut assembler = cc::Build::new();
    assembler.define("SYMBOL_PREFIX", prefix.as_str()).prefer_clang_cl_over_msvc(true);
    share_job_offsets(&mut assembler);

    for &(arch, source) in SOURCES {
        let path = Path::new(source);
        let name = path.file_stem().expect("a source has a name").display();
        println!("cargo::rustc-check-cfg=cfg(assembled, values(\"{name}\"))");
        if arch != variable("CARGO_CFG_TARGET_ARCH") || variable("CARGO_CFG_TARGET_ENDIAN") != "little" {
            continue;
        }
        println!("cargo::rerun-if-changed={}", path.with_file_name("assembly.h").display());
        println!("cargo::rerun-if-changed={source}");
        match assembler.clone().file(path).try_compile(&format!("{prefix}{name}")) {
            Ok(()) => println!("cargo::rustc-cfg=assembled=\"{name}\""),
            Err(error) => println!("cargo::warning={source} is not built, so other kernels serve instead: {error}"),
        }
    }
}

/// Defines the offsets for assembly, and writes the assertions that stop the build if `Job` disagrees with them.
fn share_job_offsets(assembler: &mut cc::Build) {
    let word = variable("CARGO_CFG_TARGET_POINTER_WIDTH").parse::<usize>().expect("a width is a number") / 8;
    let mut assertions = String::new();
    for (field, offset) in JOB_FIELDS.iter().zip((0..).step_by(word)) {
        assembler.define(&format!("JOB_{}", field.to_uppercase()), offset.to_string().as_str());
        assertions += &format!("const _: () = assert!(core::mem::offset_of!(Job, {field}) == {offset});\n");
    }
    fs::write(PathBuf::from(variable("OUT_DIR")).join("job_offsets.rs"), assertions).expect("OUT_DIR is writable");
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}
