//! The command, end to end. Nothing here depends on the whole inventory, so a new row breaks no test.

mod audit;
mod bench;
mod explain;
mod gguf;
mod inspect;
#[cfg(target_os = "linux")]
mod limits;
mod pack;
mod shards;
mod system_blas;

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::NamedTempFile;

/// A run of the command that is being set up.
struct Millstone(Command);

/// The command with these arguments, which are separated by spaces.
fn millstone(args: &str) -> Millstone {
    let mut command = Command::new(env!("CARGO_BIN_EXE_millstone"));
    command.args(args.split_whitespace()).env_remove("TRACT_CPU_ISA").env_remove("MILLSTONE_UNPROVEN");
    Millstone(command)
}

impl Millstone {
    fn isa(mut self, list: &str) -> Self {
        self.0.env("TRACT_CPU_ISA", list);
        self
    }

    fn unproven(mut self, value: &str) -> Self {
        self.0.env("MILLSTONE_UNPROVEN", value);
        self
    }

    fn file(mut self, path: &impl AsRef<Path>) -> Self {
        self.0.arg(path.as_ref());
        self
    }

    /// Its stdout and stderr, once it has exited with this status and sent no control code.
    #[track_caller]
    fn exits(mut self, status: i32) -> [String; 2] {
        let output = self.0.output().unwrap();
        let streams = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{:?}: {streams:?}", self.0);
        assert!(streams.concat().chars().all(|c| c == '\n' || !c.is_control()), "{streams:?}");
        streams
    }

    #[track_caller]
    fn text(self) -> String {
        let [stdout, stderr] = self.exits(0);
        assert_eq!(stderr, "", "progress is for terminals");
        stdout
    }

    #[track_caller]
    fn json(mut self) -> Value {
        self.0.arg("--json");
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    fn refuses(self, cause: &str) {
        let [stdout, stderr] = self.exits(2);
        assert_eq!(stdout, "");
        assert!(stderr.contains(cause), "expected {cause:?} in {stderr:?}");
    }
}

fn file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap()
}

#[test]
fn each_help_has_examples() {
    let operators = ["explain convolution", "explain pooling", "explain attention"];
    for subcommand in
        ["", "isa", "kernels", "explain", "audit", "selftest", "bench", "pack"].into_iter().chain(operators)
    {
        assert!(millstone(&format!("{subcommand} --help")).text().contains("Examples:\n  millstone "));
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    for args in ["audit", "kernels --json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut run = millstone(args);
        run.0.stdout(writer);
        assert_eq!(run.exits(0), ["", ""]);
    }
}

#[test]
fn bad_arguments_name_the_cause() {
    for (args, cause) in [
        ("explian", "'explain'"),
        ("explain --cpu hasswell", "did you mean `haswell`"),
        ("explain --arch arch64", "did you mean `aarch64`"),
        ("explain --weights flaot32", "did you mean `float32`"),
        ("explain --store flaot64", "did you mean `float64`"),
        ("explain --layout colums", "'columns'"),
        ("explain --isa -avx521f", "bad --isa: unknown CPU feature `avx521f`; did you mean `avx512f`"),
        ("explain --cpu haswell --isa +neon", "x86_64 has no such feature"),
        ("explain --precision fats", "did you mean `fast`"),
        ("selftest --kind routine --role gemv", "no row passes"),
        ("bench --weights q4_kk", "did you mean `q4_k`"),
        ("explain -m -4", "`-4` is not a whole number"),
        ("kernels gneric", "did you mean `generic`"),
        ("selftest gneric", "did you mean `generic`"),
        ("bench --kernel generic_f32_16x44", "did you mean `generic_f32_16x4`"),
        ("bench --kernel generic_f64_8x4", "can run none of these products"),
        ("bench --tokens 1,x", "`x` is not a whole number"),
        ("bench --tokens ,", "the list is empty"),
        ("bench --tokens 999999999", "past the limit"),
        ("bench --threads 0", "`0` is not a whole number from 1"),
        ("bench --seconds -1", "negative"),
        ("bench model.safetensors --weights f64", "cannot be used with"),
        ("bench absent.safetensors", "cannot use the model absent.safetensors"),
        ("bench .", "the folder holds no .gguf or .safetensors file"),
        ("bench --shapes absent.csv", "cannot use the shapes in absent.csv"),
        ("audit --check absent.json", "cannot read the audit absent.json"),
    ] {
        millstone(args).refuses(cause);
    }
}

#[test]
fn a_bad_override_is_named() {
    for args in ["isa", "kernels", "explain", "explain --cpu zen3", "selftest", "bench"] {
        millstone(args).isa("-avx521f").refuses("bad TRACT_CPU_ISA: unknown CPU feature `avx521f`; did you mean");
    }
}
