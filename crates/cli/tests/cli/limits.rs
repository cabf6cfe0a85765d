//! Files past the stated limits are refused in little memory and time, and with a short message.

use std::process::Command;

use tempfile::NamedTempFile;

use crate::{Millstone, file};

/// Runs the command in 512 MiB of data and ten seconds of CPU time.
#[track_caller]
fn refused(args: &str, input: NamedTempFile, cause: &str) {
    let mut capped = Command::new("sh");
    capped.args(["-c", r#"ulimit -d 524288 && ulimit -t 10 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_millstone")]);
    capped.args(args.split(' ')).env_remove("TRACT_CPU_ISA");
    let [_, message] = Millstone(capped).file(&input).exits(2);
    assert!(message.contains(cause) && message.len() < 2100, "expected {cause:?} in {message:.3000}");
}

/// A file of a gigabyte, all zeros after this start.
fn sparse(start: &[&[u8]]) -> NamedTempFile {
    let sparse = file(start.concat());
    sparse.as_file().set_len(1 << 30).unwrap();
    sparse
}

#[test]
fn shape_lists() {
    for (text, cause) in [
        ("1,1\n".repeat(4 << 20), "limit of 262144 rows"),
        (format!("{},8,8", "x".repeat(513)), "line 1: a name is past the limit of 512 bytes"),
        (format!("m,k\n8,{}", "9x".repeat(1 << 20)), "line 2: bad k"),
    ] {
        refused("bench --shapes", file(text), cause);
    }
    refused("bench --shapes", sparse(&[]), "limit of 16 MiB");
}

#[test]
fn safetensors() {
    let with_header = |json: String| file([&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat());
    let tensor = |name: &str, dtype: &str, shape: &str| {
        with_header(format!(r#"{{"{name}":{{"dtype":"{dtype}","shape":[{shape}0],"data_offsets":[0,0]}}}}"#))
    };
    refused("bench", tensor("w", "F32", &"1,".repeat(20 << 20)), "limit of 2097152 values");
    refused("bench", tensor(&"w".repeat(513), "I64", ""), "limit of 512 bytes");
    refused("bench", tensor("w", &"F".repeat(1 << 20), ""), "not a valid safetensors file");
    refused("bench", sparse(&[&100_000_001u64.to_le_bytes(), b"{"]), "over 100 MB");
}

#[test]
fn gguf() {
    let number = u64::to_le_bytes;
    refused("bench", sparse(&[b"GGUF\x03\0\0\0", &number(262_145)]), "limit of 262144 tensors");
    refused("bench", sparse(&[b"GGUF\x03\0\0\0", &number(0), &number(1 << 29)]), "over 100 MB");
    // One entry with no key, which is an array of 64-bit numbers.
    let array =
        sparse(&[b"GGUF\x03\0\0\0", &number(0), &number(1), &number(0), b"\x09\0\0\0\x0a\0\0\0", &number(1 << 26)]);
    refused("bench", array, "over 100 MB");
}

#[test]
fn audits() {
    let cpu = r#"{"cpu":"a","arch":"","features":[],"classes":[],"routines":[]}"#;
    refused("audit --check", file(format!(r#"{{"cpus":[{}]}}"#, [cpu; 257].join(","))), "limit of 256 CPUs");
    let doubling = format!("cpu a {}\n{}x\n{}", "b".repeat(4 << 20), "as a\n".repeat(1 << 18), "as a\n".repeat(99));
    refused("audit --check", file(doubling), "unfolds to more than the limit");
}
