//! The readers of GGUF and safetensors files.
#![no_main]

#[path = "../../crates/models/tests/samples/mod.rs"]
mod samples;

// The input is a file, and also a mask over each sample, so that the search starts from files that are whole.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    samples::check(bytes);
    for sample in [samples::gguf, samples::safetensors] {
        let mut file = sample(&mut |right| right);
        file.iter_mut().zip(bytes.iter().rev()).for_each(|(byte, flips)| *byte ^= flips);
        samples::check(&file);
    }
});
