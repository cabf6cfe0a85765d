//! Activations that are rounded once for several products.

use core::fmt;

use crate::buffer::Buffer;
use crate::driver::Unstaged;
use crate::inventory::Form;
use crate::{DataType, Element, Engine, Error, MatRef, PackedWeights, Result};

const FORMS: [Form; 3] = [Form::Groups32, Form::Groups256, Form::F32];

/// Activations rounded as [`Precision::Fast`](crate::Precision) rounds them, for weights that share an input, as Q, K
/// and V do. [`Product::linear_rounded`](crate::Product::linear_rounded) gives the same bits as rounding in each call.
///
/// Its memory is kept from one [`round`](RoundedActivations::round) to the next.
#[derive(Default)]
pub struct RoundedActivations {
    tokens: usize,
    depth: usize,
    /// For each of [`FORMS`]: its rows, and whether they are those of the current activations.
    rows: [(Buffer, bool); FORMS.len()],
}

impl RoundedActivations {
    /// No activations yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Rounds `x`, which has a row for each token, in the groups that each of these weights takes.
    pub fn round<X: Element>(&mut self, x: MatRef<'_, X>, weights: &[&PackedWeights]) -> Result<()> {
        let (engine, shape) = (Engine::native()?, x.shape());
        if !X::TYPE.widens_to_f32() {
            return Err(Error::InvalidArgument("only f32, f16 and bf16 activations are rounded"));
        }
        for weights in weights {
            Error::check_size("columns of x, the weights' depth", weights.depth(), shape.cols)?;
            form_for(weights)?;
        }

        let strides = shape.byte_strides(size_of::<X>());
        let source = Unstaged { origin: x.origin(), data: X::TYPE, strides, tokens: shape.rows, depth: shape.cols };
        (self.tokens, self.depth) = (shape.rows, shape.cols);
        self.rows.iter_mut().for_each(|(_, current)| *current = false);
        for (form, (buffer, current)) in FORMS.into_iter().zip(&mut self.rows) {
            if weights.iter().any(|weights| form_for(weights) == Ok(form)) {
                let bytes = form.bytes(shape.cols).checked_mul(shape.rows).ok_or(Error::SizeOverflow)?;
                buffer.reserve(bytes)?;
                if bytes > 0 {
                    // SAFETY: the view is checked, and the buffer has a row for each token.
                    unsafe { source.stage(engine, form, buffer.as_mut_ptr(), form.bytes(shape.cols)) };
                }
                *current = true;
            }
        }
        Ok(())
    }

    /// The tokens and the depth.
    pub(super) fn sizes(&self) -> (usize, usize) {
        (self.tokens, self.depth)
    }

    /// The rows that these weights take, which follow one another with no gaps.
    pub(super) fn rows_for(&self, weights: &PackedWeights) -> Result<(Form, *const u8)> {
        let wanted = form_for(weights)?;
        let found = FORMS.into_iter().zip(&self.rows).find(|&(form, &(_, current))| form == wanted && current);
        let missing = Error::InvalidArgument("the activations were not rounded for weights of this format");
        found.map(|(form, (buffer, _))| (form, buffer.as_ptr())).ok_or(missing)
    }
}

/// Weights of few features take their activations as they are.
fn form_for(weights: &PackedWeights) -> Result<Form> {
    let plain = Error::InvalidArgument("float weights take no rounded activations; use `Product::linear`");
    weights.layout().format.groups().ok_or(plain)?;
    Ok(weights.as_read(DataType::F32).layout().format.groups().unwrap_or(Form::F32))
}

impl fmt::Debug for RoundedActivations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RoundedActivations({} x {})", self.tokens, self.depth)
    }
}
