//! tract's convolutions and poolings.

use millstone::{Channels, Same, Window};
use millstone_graph::{Arithmetic, Convolution, Op, Pooled, Value, View};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::cnn::{Conv, Deconv, KernelFormat, MaxPool, PaddingSpec, PoolSpec, SumPool};

use super::nodes::Translation;

/// The window, and whether its last place may overhang.
fn window(spec: &PoolSpec) -> (Window, bool) {
    let window = Window::new(Channels::Last).strides(&spec.strides()).dilations(&spec.dilations());
    match &spec.padding {
        PaddingSpec::Valid => (window, false),
        PaddingSpec::Explicit(before, after) => (window.padding(before, after), false),
        PaddingSpec::ExplicitOnnxPool(before, after, ceil) => (window.padding(before, after), *ceil),
        PaddingSpec::SameUpper => (window.same_padding(Same::Upper), false),
        PaddingSpec::SameLower => (window.same_padding(Same::Lower), false),
    }
}

/// What is done to NCHW images, and the dimensions of its NHWC output for those of an input.
type Operation<'a> = (
    &'a dyn Fn(&mut Translation<'_>, Value) -> TractResult<Value>,
    &'a dyn Fn(&[usize]) -> millstone::Result<Vec<usize>>,
);

impl Translation<'_> {
    pub fn image(&mut self, node: &TypedNode, inputs: &[Value]) -> TractResult<Value> {
        if let Some(op) = node.op_as::<Conv>().filter(|op| op.kernel_fmt == KernelFormat::OIHW) {
            return self.convolution(node, inputs, (&op.pool_spec, op.group), None);
        }
        if let Some(op) = node.op_as::<Deconv>().filter(|op| op.kernel_format == KernelFormat::OIHW) {
            ensure!(
                matches!(op.pool_spec.padding, PaddingSpec::Valid | PaddingSpec::Explicit(..)),
                "its padding is not explicit"
            );
            return self.convolution(node, inputs, (&op.pool_spec, op.group), Some(op.adjustments.to_vec()));
        }
        let mean = node.op_as::<SumPool>().filter(|op| op.normalize);
        let spec = node
            .op_as::<MaxPool>()
            .map(|op| &op.pool_spec)
            .or(mean.map(|op| &op.pool_spec))
            .context("it stays with tract")?;
        let ((window, ceil), size) = (window(spec), spec.kernel_shape.to_vec());
        let pooled = match mean {
            Some(mean) => {
                Pooled::Mean { size, window, ceil, counts_padding: mean.count_include_pad, counts_overhang: false }
            }
            None => Pooled::Max { size, window, ceil },
        };
        // Runtimes differ on whether an overhang counts as padding.
        ensure!(!matches!(pooled, Pooled::Mean { ceil: true, counts_padding: true, .. }), "it may count an overhang");
        let pool = |own: &mut Translation<'_>, x| own.graph.add(Op::Pool(pooled.clone()), &[x]);
        self.on_images(node, inputs[0], spec, (&pool, &|dims| pooled.pooling().output_dims(dims)))
    }

    fn convolution(
        &mut self,
        node: &TypedNode,
        inputs: &[Value],
        (spec, groups): (&PoolSpec, usize),
        output_padding: Option<Vec<usize>>,
    ) -> TractResult<Value> {
        let (&[x, mut weights, bias], (window, false)) = (inputs, window(spec)) else {
            bail!("it is no plain convolution")
        };
        ensure!(self.source.is_constant[node.inputs[1].node], "its filters vary");
        let facts = self.model.node_input_facts(node.id)?;
        ensure!(facts.iter().all(|fact| fact.datum_type == DatumType::F32), "it is not on floats");
        let mut dims = facts[1].shape.as_concrete().context("its filters' shape must be known")?.to_vec();
        if output_padding.is_some() {
            // tract has exchanged each group's inputs and outputs. This brings ONNX's order back.
            let (outputs, inputs) = (dims[0] / groups, dims[1]);
            (dims[0], dims[1]) = (groups * inputs, outputs);
            weights = self.graph.reshape(weights, &[groups as i64, outputs as i64, inputs as i64, -1])?;
            weights = self.graph.view(View::Transpose(vec![0, 2, 1, 3]), weights)?;
            weights = self.graph.reshape(weights, &Vec::from_iter(dims.iter().map(|&len| len as i64)))?;
        }
        let convolution = Convolution { window, groups, output_padding };
        let (filters, has_bias) =
            (convolution.spec(&dims)?, !facts[2].konst.as_ref().is_some_and(|bias| bias.is_zero().unwrap_or(false)));
        let convolve = |own: &mut Translation<'_>, x| {
            let (y, bias) = (
                own.graph.add(Op::Conv(convolution.clone()), &[x, weights])?,
                own.graph.per_channel(bias, dims.len())?,
            );
            if has_bias { own.graph.arithmetic(Arithmetic::Add, y, bias) } else { Ok(y) }
        };
        self.on_images(node, x, spec, (&convolve, &|dims| filters.output_dims(dims)))
    }

    /// For images in any of tract's formats, if millstone agrees with tract on the output's size.
    fn on_images(
        &mut self,
        node: &TypedNode,
        mut x: Value,
        spec: &PoolSpec,
        (apply, output_dims): Operation<'_>,
    ) -> TractResult<Value> {
        const ANY_LENGTH: usize = 1 << 12;
        let [input, output] = [self.model.outlet_fact(node.inputs[0])?, &node.outputs[0].fact].map(|fact| {
            let shape = spec.data_format.shape(fact.shape.to_tvec())?;
            let nhwc = [shape.n().unwrap_or(&TDim::Val(1))]
                .into_iter()
                .chain(shape.hw_dims())
                .chain([shape.c()])
                .map(TDim::as_usize);
            TractResult::Ok(Vec::from_iter(nhwc))
        });
        let (input, output) = (input?, output?);
        let ours = output_dims(&Vec::from_iter(input.iter().map(|len| len.unwrap_or(ANY_LENGTH))))?;
        ensure!(
            output.iter().zip(ours).all(|(len, ours)| len.is_none_or(|len| len == ours)),
            "its output has another size"
        );

        let (last, has_batch, is_nhwc) = (input.len() - 1, spec.data_format.has_n(), spec.data_format.c_is_last());
        x = if has_batch { x } else { self.graph.view_with(View::Unsqueeze, x, &[0])? };
        x = if is_nhwc {
            self.graph.view(View::Transpose([0, last].into_iter().chain(1..last).collect()), x)?
        } else {
            x
        };
        let mut y = apply(self, x)?;
        y = if is_nhwc {
            self.graph.view(View::Transpose([0].into_iter().chain(2..=last).chain([1]).collect()), y)?
        } else {
            y
        };
        if has_batch { Ok(y) } else { self.graph.view_with(View::Squeeze, y, &[0]) }
    }
}
