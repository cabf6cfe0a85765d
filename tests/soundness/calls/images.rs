//! Convolution and pooling.

use millstone::{Channels, Filters, Pooling, Result, Same, Window, f16};

use super::array::Value;
use super::engines::placed;
use super::steps::Operands;
use super::{Dice, with_type};

/// A window, and what it was made for.
struct Frame {
    layout: Channels,
    window: Window,
    taps: Vec<usize>,
}

impl Frame {
    fn new(dice: &mut Dice) -> Self {
        let (layout, rank) = (dice.pick(&[Channels::First, Channels::Last]), dice.pick(&[2, 2, 1]));
        let list = |dice: &mut Dice, most| Vec::from_iter((0..dice.about(rank).min(3)).map(|_| dice.up_to(most)));
        let mut window = Window::new(layout);
        for _ in 0..dice.below(4) {
            window = match dice.below(6) {
                0 | 1 => window.padding(&list(dice, 2), &list(dice, 2)),
                2 => window.strides(&list(dice, 3)),
                3 => window.dilations(&list(dice, 2)),
                4 => window.same_padding(dice.pick(&[Same::Upper, Same::Lower])),
                // Windows that are far apart reach few pixels, however wide the padding is.
                _ => {
                    let far = vec![dice.huge(); rank];
                    let window = window.padding(dice.pick(&[&far[..], &[0; 2][..rank]]), &far).strides(&far);
                    dice.pick(&[window, window.dilations(&far)])
                }
            };
        }
        let taps = dice.maybe(2, |dice| list(dice, 4)).unwrap_or_else(|| vec![dice.pick(&[3, 1]); rank]);
        Self { layout, window, taps }
    }

    fn images(&self, dice: &mut Dice, channels: usize) -> Vec<usize> {
        let mut dims = vec![dice.up_to(2)];
        dims.extend(self.taps.iter().map(|_| dice.maybe(4, Dice::size).unwrap_or_else(|| dice.up_to(7))));
        dims.insert(if self.layout == Channels::First { 1 } else { dims.len() }, channels);
        dims
    }
}

pub fn convolutions(dice: &mut Dice) -> Result<()> {
    convolve_by(dice, |_, filters| Ok(filters))
}

#[cfg(feature = "saved")]
pub fn saved_convolutions(dice: &mut Dice) -> Result<()> {
    convolve_by(dice, |dice, filters| super::records::reopened(dice, &filters))
}

/// Convolves with what `change` makes of new filters.
fn convolve_by(dice: &mut Dice, change: fn(&mut Dice, Filters) -> Result<Filters>) -> Result<()> {
    let (frame, groups) = (Frame::new(dice), dice.maybe(2, |dice| dice.up_to(4)).unwrap_or(1));
    let [inputs, outputs] = [(); 2].map(|()| dice.maybe(4, |dice| dice.pick(&[1, 16, 33])).unwrap_or(dice.up_to(9)));
    let [all_inputs, all_outputs] = [inputs, outputs].map(|channels| channels.wrapping_mul(groups));
    let (dims, window) = ([&[all_outputs, inputs], &frame.taps[..]].concat(), frame.window);
    let filters = match dice.below(6) {
        0 | 1 => Filters::new(dice.input(&dims)?.tensor()?, groups, window)?,
        2 => Filters::winograd(dice.input(&dims)?.tensor()?, groups, window)?,
        3 => {
            let weights = dice.input(&[&[all_inputs, outputs], &frame.taps[..]].concat())?;
            Filters::transposed(weights.tensor()?, groups, window, &vec![dice.up_to(2); frame.taps.len()])?
        }
        _ => {
            let (weights, terms) = (dice.input::<i8>(&dims)?, dice.terms(all_outputs)?);
            let mut filters = Filters::from_integers(weights.tensor()?, terms.get(), groups, window)?;
            if dice.one_in(2) {
                filters = filters.with_integer_bias(&dice.values(all_outputs)?)?;
            }
            let filters = change(dice, filters)?;
            return with_type!(dice, Y in [i32, f32, u8] => convolve::<u8, Y>(dice, &frame, &filters, all_inputs));
        }
    };
    let filters = change(dice, filters)?;
    with_type!(dice, Y in [f32, f32, f16, u8] => convolve::<f32, Y>(dice, &frame, &filters, all_inputs))
}

fn convolve<X: Value, Y: Value<Epilogue = f32>>(
    dice: &mut Dice,
    frame: &Frame,
    filters: &Filters,
    channels: usize,
) -> Result<()> {
    let dims = frame.images(dice, channels);
    let (x, dims) = (dice.input::<X>(&dims)?, filters.output_dims(&dims)?);
    let (mut y, mut place) = (dice.output::<Y>(&dims)?, dice.place());
    let area = |pixels: &[usize]| pixels.iter().fold(1, |area: usize, &len| area.saturating_mul(len));
    let matrices = match (frame.layout, &dims[1..]) {
        (Channels::First, [channels, pixels @ ..]) => [dims[0], *channels, area(pixels)],
        (_, all) => [dims[0], area(&all[..all.len() - 1]), all[all.len() - 1]],
    };
    let (operands, residual) = (Operands::new(dice, &matrices), dice.input(&dims)?);
    let residual = residual.tensor().and_then(|images| frame.layout.matrices(images)).ok();
    let (steps, input) = (operands.steps(dice, &residual), dice.input_terms::<X>(1)?);
    let product = placed!(dice.product::<Y>(&steps, &input), place);
    y.written(|y| product.convolve(x.tensor()?, filters, y.tensor_mut()?))
}

pub fn poolings(dice: &mut Dice) -> Result<()> {
    let (frame, channels, mut place) = (Frame::new(dice), dice.size(), dice.place());
    let pooling = match dice.below(8) {
        ..3 => Pooling::max(&frame.taps, frame.window),
        3..6 => Pooling::average(&frame.taps, frame.window),
        6 => Pooling::global_max(frame.layout),
        _ => Pooling::global_average(frame.layout),
    };
    let pooling = placed!(pooling.ceil_mode(dice.one_in(2)).count_padding(dice.one_in(2)), place);
    let dims = frame.images(dice, channels);
    with_type!(dice, T in [f32, f32, i8] => {
        let (x, mut y) = (dice.input::<T>(&dims)?, dice.output::<T>(&pooling.output_dims(&dims)?)?);
        y.written(|y| pooling.run(x.tensor()?, y.tensor_mut()?))
    })
}
