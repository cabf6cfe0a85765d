//! Attention, whose tensors all have one type, but for a boolean mask.

use anyhow::Result;
use millstone::{Attention, Mask, TensorMut};
use safetensors::Dtype;
use serde::Deserialize;

use crate::tensors::{Output, Tensors};

#[derive(Deserialize)]
pub struct Call {
    q: String,
    k: String,
    v: String,
    mask: Option<String>,
    causal: bool,
    offset: isize,
    window: Option<usize>,
    scale: Option<f32>,
    cap: Option<f32>,
}

impl Call {
    pub fn run<T: Output>(&self, tensors: &Tensors<'_>, y: &mut [T], dims: &[usize]) -> Result<()> {
        let (seen, bias);
        let mask = match &self.mask {
            Some(name) if tensors.dtype(name)? == Dtype::U8 => {
                seen = tensors.load(name)?;
                Some(Mask::nonzero(seen.tensor()?)?)
            }
            Some(name) => {
                bias = tensors.load::<T>(name)?;
                Some(Mask::additive(bias.tensor()?)?)
            }
            None => None,
        };
        let mut call = Attention::new().offset(self.offset);
        call = if self.causal { call.causal() } else { call };
        call = mask.into_iter().fold(call, Attention::mask);
        call = self.window.into_iter().fold(call, Attention::window);
        call = self.scale.into_iter().fold(call, Attention::scale);
        call = self.cap.into_iter().fold(call, Attention::soft_cap);
        let [q, k, v] = [&self.q, &self.k, &self.v].map(|name| tensors.load::<T>(name));
        Ok(call.run(q?.tensor()?, k?.tensor()?, v?.tensor()?, TensorMut::new(y, dims)?)?)
    }
}
