//! The error bounds of the activations, and their bits on every CPU.

use millstone::inventory::Operation;
use millstone::selftest::approximation;
use millstone::{Engine, MatMut, Norm, Operand, Step};

use super::{ACTIVATIONS, fine, is_fused, on};
use crate::support::{engines, hash, sample};

/// Neighbouring floats, over which the true function is nearly always a parabola to within a hundredth of its bound.
const RUN: usize = 256;

/// The largest share of its bound that an error in the run takes, with any of the engines.
fn worst_in_run(engines: &[&Engine], (step, operation): (Step<'_>, Operation), first: u32) -> f64 {
    let x: [f32; RUN] = std::array::from_fn(|index| f32::from_bits(first + index as u32));
    let expected = |index: usize| approximation(operation, x[index]).unwrap();
    let knots = [0, RUN / 2, RUN - 1].map(expected);
    let [a, b, c] = knots.map(|knot| knot.value);
    let tolerance = knots.iter().fold(f64::INFINITY, |least, knot| least.min(knot.tolerance));
    let (middle, last) = ((RUN / 2) as f64, (RUN - 1) as f64);
    let slope = (b - a) / middle;
    let bend = ((c - a) / last - slope) / (last - middle);
    let parabola = |at: f64| a + at * (slope + bend * (at - middle));
    // Near a zero, one bound does not serve the whole run either.
    let lies_on_it = |index: usize| (parabola(index as f64) - expected(index).value).abs() <= tolerance / 100.0;
    let is_parabola =
        lies_on_it(RUN / 4) && lies_on_it(3 * RUN / 4) && knots.iter().all(|knot| knot.tolerance <= 1.1 * tolerance);

    let worst_of = |engine: &&Engine| {
        let mut y = [0.0f32; RUN];
        on(engine).map(&[step], (&x, &mut y)).unwrap();
        let is_bounded = [Operation::Tanh, Operation::Erf, Operation::Sigmoid].contains(&operation);
        assert!(!is_bounded || y.iter().filter(|y| y.abs() > 1.0).count() == 0, "{operation} near {:e}", x[0]);
        if !is_parabola {
            let is_right = |index: usize| match x[index].is_nan() || a == c || a.is_nan() && c.is_nan() {
                true => knots[2].admits(y[index].into()),
                false => expected(index).admits(y[index].into()),
            };
            return if (0..RUN).all(is_right) { 0.0 } else { f64::INFINITY };
        }
        // The bits of a magnitude are in its order, with NaN above all.
        let error = |(at, y): (i32, &f32)| ((f64::from(*y) - parabola(at.into())) / tolerance) as f32;
        let bits = (0..RUN as i32).zip(&y).map(error).fold(0, |bits, error| bits.max(error.abs().to_bits() as i32));
        f32::from_bits(bits as u32).into()
    };
    engines.iter().map(worst_of).max_by(f64::total_cmp).unwrap()
}

fn sweep(engines: &[&Engine], runs: &(impl Iterator<Item = u32> + Clone)) {
    let mut report = String::new();
    let is_within = ACTIVATIONS.map(|activation| {
        let shares = runs.clone().map(|first| (worst_in_run(engines, activation, first), f32::from_bits(first)));
        let (share, x) = shares.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        report += &format!("{}: {share:.3} of its bound, near {x:e}\n", activation.1);
        share <= 1.0
    });
    println!("{report}");
    assert_eq!(is_within, [true; ACTIVATIONS.len()]);
}

fn all_runs() -> impl Iterator<Item = u32> + Clone {
    (0..=u32::MAX).step_by(RUN)
}

#[test]
fn activations_keep_their_bounds_on_a_sample() {
    let runs: Vec<_> = sample(all_runs().step_by(8191)).collect();
    let edges = [f32::INFINITY, f32::NEG_INFINITY, 0.0, 0.999_984_74, 1.0].map(f32::to_bits);
    sweep(&Vec::from_iter(engines()), &runs.into_iter().chain(edges));
}

#[test]
#[ignore = "takes a few minutes"]
fn fused_activations_keep_their_bounds_on_every_f32() {
    sweep(&[&engines()[0]], &all_runs());
}

#[test]
#[ignore = "takes a few minutes"]
fn portable_activations_keep_their_bounds_on_every_f32() {
    sweep(&[engines().iter().find(|engine| !is_fused(engine)).unwrap()], &all_runs());
}

/// The checksums are those of x86-64.
#[test]
fn results_are_the_same_on_every_cpu() {
    let checksum = |engine| {
        let mut results = vec![];
        for (step, _) in ACTIVATIONS {
            // Architectures differ in the sign of the NaN that they make.
            let least = if matches!(step, Step::Log) { 0.0 } else { f32::MIN };
            let mut x: Vec<_> =
                fine(1, 1500).iter().zip([1.0, 0.01, 14.0].iter().cycle()).map(|(x, by)| x * by).collect();
            on(engine).map(&[Step::Max(Operand::Scalar(least)), step], &mut x).unwrap();
            results.extend(x);
        }
        for cols in [1, 7, 16, 29, 77, 256, 333, 9001] {
            let (mut x, scale, mut sums) = ([(); 4].map(|()| fine(cols, 3 * cols)), fine(2, cols), [0.0; 3]);
            let [a, b, c, d] = x.each_mut().map(|x| MatMut::row_major(x, 3, cols).unwrap());
            on(engine).softmax(a).unwrap();
            on(engine).log_softmax(b).unwrap();
            on(engine).layer_norm(Norm::new(1e-5).scale(&scale).bias(&scale), c).unwrap();
            on(engine).rms_norm(Norm::new(1e-5).scale(&scale), d).unwrap();
            on(engine).sum(&scale, &mut sums[..1]).unwrap();
            results.extend(x.concat().into_iter().chain(sums));
        }
        results.iter().fold(0u32, |sum, y| hash(sum as usize, (y + 0.0).to_bits() as usize, 0) as u32)
    };
    let pinned = |engine| if is_fused(engine) { 3_305_373_934 } else { 3_485_156_211 };
    assert_eq!(Vec::from_iter(engines().iter().map(checksum)), Vec::from_iter(engines().iter().map(pinned)));
}
