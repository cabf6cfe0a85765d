//! Elementwise and row operators.

use millstone::{
    Element, InOut, MatMut, MatRef, Norm, Operand, Pairing, Pool, Quantization, Result, Rotary, Routines, Step, bf16,
    f16,
};

use super::abi::{Job, Operator, Tensor};

/// An operator that may work in place.
#[derive(Clone, Copy)]
enum Transform {
    Convert,
    Map(Step<'static>),
    Softmax,
    LogSoftmax,
    LayerNorm(Norm<'static>),
    RmsNorm(Norm<'static>),
    Rotary(Rotary<'static>),
}

impl Transform {
    fn of(operator: &'static Operator) -> Option<Self> {
        let [x, second, third] = &operator.inputs;
        let norm = || Norm::new(operator.setting("epsilon") as f32).scale(second.elements());
        Some(match operator.name() {
            "exp" => Self::Map(Step::Exp),
            "tanh" => Self::Map(Step::Tanh),
            "sigmoid" => Self::Map(Step::Sigmoid),
            "erf" => Self::Map(Step::Erf),
            "gelu" => Self::Map(Step::Gelu),
            "gelu-tanh" => Self::Map(Step::GeluTanh),
            "silu" => Self::Map(Step::Silu),
            "hard-swish" => Self::Map(Step::HardSwish),
            "relu" => Self::Map(Step::Relu),
            "leaky-relu" => Self::Map(Step::LeakyRelu(operator.setting("slope") as f32)),
            "add" => Self::Map(Step::Add(Operand::Matrix(matrix(second)))),
            "mul" => Self::Map(Step::Mul(Operand::Matrix(matrix(second)))),
            "convert" => Self::Convert,
            "softmax" => Self::Softmax,
            "log-softmax" => Self::LogSoftmax,
            "layer-norm" => Self::LayerNorm(norm().bias(third.elements())),
            "rms-norm" => Self::RmsNorm(norm()),
            "rotary" => {
                let heads = x.dims()[1] / (2 * second.dims()[1]);
                Self::Rotary(Rotary::new(Pairing::Halves, matrix(second), matrix(third)).heads(heads))
            }
            _ => return None,
        })
    }

    #[inline]
    fn run(&self, routines: Routines<'_>, io: impl InOut) -> Result<()> {
        match self {
            Self::Convert => routines.map(&[], io),
            Self::Map(step) => routines.map(std::slice::from_ref(step), io),
            Self::Softmax => routines.softmax(io),
            Self::LogSoftmax => routines.log_softmax(io),
            Self::LayerNorm(norm) => routines.layer_norm(*norm, io),
            Self::RmsNorm(norm) => routines.rms_norm(*norm, io),
            Self::Rotary(rotary) => routines.rotary(*rotary, io),
        }
    }

    fn job<X: Element, Y: Element>(self, operator: &'static Operator, pool: Option<&'static Pool>) -> Job {
        let (x, mut y) = (matrix::<X>(&operator.inputs[0]), matrix_mut::<Y>(&operator.output));
        if operator.flag("inplace") {
            return job(pool, move |routines| self.run(routines, y.reborrow()));
        }
        job(pool, move |routines| self.run(routines, (x, y.reborrow())))
    }
}

#[inline]
fn matrix<T: Element>(tensor: &Tensor) -> MatRef<'_, T> {
    MatRef::row_major(tensor.elements(), tensor.dims()[0], tensor.dims()[1]).unwrap()
}

fn matrix_mut<T: Element>(tensor: &Tensor) -> MatMut<'_, T> {
    MatMut::row_major(tensor.elements_mut(), tensor.dims()[0], tensor.dims()[1]).unwrap()
}

fn job(pool: Option<&'static Pool>, mut call: impl FnMut(Routines<'static>) -> Result<()> + 'static) -> Job {
    Box::new(move || call(pool.map_or_else(Routines::new, |pool| Routines::new().executor(pool))).unwrap())
}

pub fn prepare(operator: &'static Operator, pool: Option<&'static Pool>) -> Option<Job> {
    let (x, y) = (&operator.inputs[0], &operator.output);
    if let Some(transform) = Transform::of(operator) {
        return match (x.data_type(), y.data_type()) {
            ("f32", "f32") => Some(transform.job::<f32, f32>(operator, pool)),
            ("f32", "f16") => Some(transform.job::<f32, f16>(operator, pool)),
            ("f32", "bf16") => Some(transform.job::<f32, bf16>(operator, pool)),
            ("f16", "f32") => Some(transform.job::<f16, f32>(operator, pool)),
            ("f16", "f16") => Some(transform.job::<f16, f16>(operator, pool)),
            _ => None,
        };
    }
    let quantization = Quantization { scales: vec![operator.setting("scale") as f32].leak(), zero_points: &[0] };
    Some(match operator.name() {
        "sum" => job(pool, |routines| routines.sum(matrix::<f32>(x), y.elements_mut())),
        "max" => job(pool, |routines| routines.max(matrix::<f32>(x), y.elements_mut())),
        "transpose" => job(pool, |routines| routines.transpose(matrix::<f32>(x), y.elements_mut::<f32>())),
        "quantize" => {
            job(pool, move |routines| routines.quantize(quantization, (matrix::<f32>(x), y.elements_mut::<i8>())))
        }
        "dequantize" => {
            job(pool, move |routines| routines.dequantize(quantization, (matrix::<i8>(x), y.elements_mut::<f32>())))
        }
        _ => return None,
    })
}
