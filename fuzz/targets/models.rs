//! The readers of GGUF, safetensors and packed files.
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
    // The packed sample is longer than an input, so each three bytes are a place in it and a new value.
    let mut file = samples::PACKED.to_vec();
    for &[low, high, value] in bytes.as_chunks().0 {
        file[usize::from(u16::from_le_bytes([low, high])) % samples::PACKED.len()] = value;
    }
    samples::check(&file);
    samples::seal(&mut file);
    samples::check(&file);
});
