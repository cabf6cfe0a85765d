//! Seeded damage to small files of each kind. `fuzz/` starts from the same files, and makes the same checks.

mod samples;

use fastrand::Rng;
use itertools::Itertools;

/// Numbers at which sizes wrap, in the forms that each kind of header has them.
fn number(random: &mut Rng) -> u64 {
    let power = 1u64 << random.u32(..64);
    random.choice([0, 1, 2, 32, power, power - 1, power.wrapping_neg(), u64::MAX]).unwrap()
}

/// The percentage of damaged copies that are still read.
fn survivors(damaged: fn(&mut Rng) -> Vec<u8>) -> usize {
    (0..10_000).filter(|&seed| samples::check(&damaged(&mut Rng::with_seed(seed)))).count() / 100
}

#[test]
fn gguf() {
    assert!(samples::check(&samples::gguf(&mut |right| right)));
    let damaged = |random: &mut Rng| {
        let mut file = samples::gguf(&mut |right| if random.u8(..24) == 0 { number(random) } else { right });
        file.truncate(random.usize(..8 * file.len()));
        file
    };
    assert!((10..90).contains(&survivors(damaged)));
}

#[test]
fn safetensors() {
    assert!(samples::check(&samples::safetensors(&mut |right| right)));
    let damaged = |random: &mut Rng| {
        let mut file = samples::safetensors(&mut |right| if random.u8(..12) == 0 { number(random) } else { right });
        let at = random.usize(..4 * file.len());
        file.get_mut(at).into_iter().for_each(|byte| *byte = random.choice(*b"{}[],\":0\\\xff").unwrap());
        file
    };
    assert!((10..90).contains(&survivors(damaged)));
}

#[test]
fn packed() {
    assert!(samples::check(samples::PACKED));
    let damaged = |random: &mut Rng| {
        let mut file = samples::PACKED.to_vec();
        let (digits, any) = (file.iter().positions(u8::is_ascii_digit).collect_vec(), random.usize(..file.len()));
        file[random.choice(digits).unwrap()] = random.digit(10) as u8;
        file[any] = random.u8(..);
        samples::seal(&mut file);
        file
    };
    assert!((10..90).contains(&survivors(damaged)));
}
