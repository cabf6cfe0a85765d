//! A convolution's bits depend on neither its layout, its threads nor its CPU.

use millstone::dispatch::Query;
use millstone::{Channels, Engine, Format, Product};

use super::case::{Case, Frame, Way, whole};
use super::tensor::{Index, assert_elements, indices};
use crate::support::{Spawner, engines, sample};

fn fraction(seed: usize) -> impl Fn(Index) -> f64 + Copy {
    move |index| f64::from((whole(seed, index, 1 << 30) / f64::from(1 << 29) - 1.0) as f32)
}

fn run(case: &Case, engine: &Engine, threads: &Spawner) -> Vec<f64> {
    let product = Product::new().engine(engine).executor(threads);
    case.run::<f32, f32>(product, &case.filters(fraction(2)), fraction(1), |_| f64::NAN)
}

fn is_fused(engine: &Engine) -> bool {
    engine.dispatcher().choose(&Query::new(Format::F32)).unwrap().kernel.fused
}

/// Each with its way, groups, inputs and outputs.
const LAYERS: [(Way, usize, usize, usize); 8] = [
    (Way { dilation: 2, ..Way::new(9, 3, 1, 2) }, 1, 130, 40),
    (Way::new(9, 3, 1, 1), 1, 130, 40),
    (Way::new(8, 1, 1, 0), 1, 1030, 33),
    (Way::new(41, 3, 2, 1), 2, 30, 3),
    (Way::new(60, 3, 1, 1), 2, 3, 20),
    (Way::new(30, 3, 1, 1), 8, 5, 10),
    (Way::new(30, 3, 1, 1), 70, 1, 1),
    (Way::new(40, 5, 2, 2), 20, 1, 2),
];

const LARGE: (Way, usize, usize, usize) = (Way::new(19, 3, 1, 1), 1, 70, 80);

#[test]
fn layouts_threads_and_cpus_give_the_same_bits() {
    for (winograd, (way, groups, inputs, outputs)) in
        sample(LAYERS.map(|layer| (false, layer)).into_iter().chain([(true, LARGE)]))
    {
        let case = |layout| Case { winograd, ..Case::new(Frame::square(layout, way), groups, inputs, outputs) };
        for engine in engines() {
            let model = engines().iter().find(|model| is_fused(model) == is_fused(engine)).unwrap();
            let expected = run(&case(Channels::Last), model, &Spawner::new(1));
            for (layout, threads) in [(Channels::First, 1), (Channels::First, 2), (Channels::Last, 5)] {
                let spawner = Spawner::new(threads);
                assert!(run(&case(layout), engine, &spawner) == expected, "{:?} on {threads} threads", case(layout));
                assert_eq!(spawner.most_used() > 1, threads > 1, "{:?}", case(layout));
            }
        }
    }
}

#[test]
fn a_sum_is_one_chain_through_the_taps_and_then_the_channels() {
    let way = Way::new(6, 3, 1, 1);
    for (engine, filters) in itertools::iproduct!(engines().iter().filter(|engine| is_fused(engine)), [3, 20, 32]) {
        let case = Case::new(Frame::square(Channels::First, way), 1, 7, filters);
        let chain = |[_, filter, row, col]: Index| {
            let terms = itertools::iproduct!(0..3, 0..3, 0..7).filter_map(|(down, across, channel)| {
                let x = fraction(1)([0, channel, way.input_of(row, down)?, way.input_of(col, across)?]);
                Some((x as f32, fraction(2)([filter, channel, down, across]) as f32))
            });
            f64::from(terms.fold(0.0, |sum, (x, weight)| x.mul_add(weight, sum)))
        };
        assert_elements(case.y_sizes(), &run(&case, engine, &Spawner::new(1)), chain, &case);
    }
}

#[test]
fn winograd_is_about_as_accurate_as_windows() {
    let case = Case::new(Frame::square(Channels::Last, Way::new(8, 3, 1, 1)), 1, 64, 16);
    let error = |winograd| {
        let found = run(&Case { winograd, ..case }, &engines()[0], &Spawner::new(1));
        let errors =
            indices(case.y_sizes()).zip(found).map(|(index, found)| found - case.sum(index, fraction(1), fraction(2)));
        errors.map(|error| error * error).sum::<f64>().sqrt()
    };
    let ratio = error(true) / error(false);
    assert!(ratio != 1.0 && ratio < 1.5, "{ratio}");
}

#[test]
fn small_work_stays_on_the_calling_thread() {
    for (groups, channels) in [(1, 8), (8, 1)] {
        let spawner = Spawner::new(4);
        run(
            &Case::new(Frame::square(Channels::Last, Way::new(4, 3, 1, 1)), groups, channels, channels),
            &engines()[0],
            &spawner,
        );
        assert_eq!(spawner.most_used(), 1);
    }
}
