//! The recurrent layers of hybrid models.

use millstone::{DeltaRule, Recurrence, SelectiveScan};

use crate::context::{Place, millstone_context};
use crate::pointers::{self, reserves_room};
use crate::status::{Result, guard, millstone_status};
use crate::steps::{Steps, Target, millstone_step};
use crate::tensor::millstone_tensor;
use crate::view::{Output, Span};

/// The options of `millstone_gated_delta_rule`, `millstone_selective_scan` and `millstone_short_convolution`.
///
/// Each of those updates an F32 state in place, which is zeros for a new sequence. Leading dimensions of 1 may be left
/// out. A sequence gives the same bits however its tokens are cut into calls.
#[repr(C)]
pub struct millstone_recurrence_options {
    /// Multiplies the delta rule's outputs; 0 for `1 / sqrt(key size)`.
    scale: f32,
    /// Unless 0, head `h` takes key head `h % key heads`, as in ggml's delta rule. Otherwise neighbours share one.
    tiled_heads: u32,
    /// I32 with no gaps, or absent. For a continuous batch, whose tensors have a batch of 1: the first token of each
    /// sequence, and then the number of tokens.
    token_starts: millstone_tensor,
    /// I32 with no gaps, or absent: the index of each sequence's state, in a pool of any size.
    state_slots: millstone_tensor,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_recurrence_options);

/// What all three functions start with.
struct Start<'a> {
    recurrence: Recurrence<'a>,
    state: Output<'a>,
    output: Output<'a>,
    spans: [Span; 2],
}

impl<'a> Start<'a> {
    /// # Safety
    /// The pointers must keep the header's contract for `'a`.
    unsafe fn new(
        context: *const millstone_context,
        options: *const millstone_recurrence_options,
        [state, output]: [&'a millstone_tensor; 2],
    ) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        let (place, options) = unsafe { (Place::of(context)?, pointers::options(options, "options")?) };
        let state = state.output("state", &[])?;
        let output = output.output("output", &[state.span()])?;
        let (mut recurrence, spans) = (placed!(Recurrence::new(), place), [state.span(), output.span()]);
        if options.scale != 0.0 {
            recurrence = recurrence.scale(options.scale);
        }
        if options.tiled_heads != 0 {
            recurrence = recurrence.tiled_heads();
        }
        if let Some(starts) = options.token_starts.optional("token_starts", &spans)? {
            recurrence = recurrence.token_starts(starts.indices()?);
        }
        if let Some(slots) = options.state_slots.optional("state_slots", &spans)? {
            recurrence = recurrence.state_slots(slots.indices()?);
        }
        Ok(Self { recurrence, state, output, spans })
    }
}

/// For each token and head: `S = exp(log_decay) * S`, then `S += outer(key, beta * (value - key * S))`, and the output
/// is `scale * query * S`.
///
/// The queries and keys are batch x tokens x key heads x key size. The values, which have their type, and the output
/// are batch x tokens x heads x value size. Those are F32, F16 or BF16. The log decays and betas are F32, batch x
/// tokens x heads. The state is sequences x heads x key size x value size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_gated_delta_rule(
    context: *const millstone_context,
    queries: millstone_tensor,
    keys: millstone_tensor,
    values: millstone_tensor,
    log_decays: millstone_tensor,
    betas: millstone_tensor,
    state: millstone_tensor,
    output: millstone_tensor,
    options: *const millstone_recurrence_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let Start { recurrence, state, output, spans } = unsafe { Start::new(context, options, [&state, &output]) }?;
        let (queries, keys) = (queries.input("queries", &spans)?, keys.input("keys", &spans)?);
        let (values, state) = (values.input("values", &spans)?, state.tensor()?);
        let log_decays = log_decays.input("log_decays", &spans)?.tensor()?;
        let betas = betas.input("betas", &spans)?.tensor()?;
        with_type!(T: floats = values => {
            let (queries, keys, values) = (queries.tensor()?, keys.tensor()?, values.tensor::<T>()?);
            let inputs = DeltaRule { queries, keys, values, log_decays, betas };
            with_type!(O: floats = output => recurrence.gated_delta_rule(inputs, state, output.tensor::<O>()?))
        })
    })
}

/// Mamba-2's scan. For each token and head: `S = exp(dt * a) * S + outer(b, dt * x)`, and the output is `c * S + d * x`.
///
/// `x` and the output are batch x tokens x heads x head size. `b` and `c`, which have the type of `x`, are batch x
/// tokens x groups x state size. Those are F32, F16 or BF16. `dt` is F32, batch x tokens x heads, after its bias and
/// softplus. `a` and `d` have an F32 for each head, and `d` may be absent. The state is sequences x heads x state size
/// x head size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_selective_scan(
    context: *const millstone_context,
    x: millstone_tensor,
    dt: millstone_tensor,
    a: millstone_tensor,
    b: millstone_tensor,
    c: millstone_tensor,
    d: millstone_tensor,
    state: millstone_tensor,
    output: millstone_tensor,
    options: *const millstone_recurrence_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let Start { recurrence, state, output, spans } = unsafe { Start::new(context, options, [&state, &output]) }?;
        let (x, b, c) = (x.input("x", &spans)?, b.input("b", &spans)?, c.input("c", &spans)?);
        let (a, d) = (a.input("a", &spans)?.slice()?, d.optional_slice("d", &spans)?);
        let (dt, state) = (dt.input("dt", &spans)?.tensor()?, state.tensor()?);
        with_type!(T: floats = x => {
            let inputs = SelectiveScan { x: x.tensor::<T>()?, dt, a, b: b.tensor()?, c: c.tensor()?, d };
            with_type!(O: floats = output => recurrence.selective_scan(inputs, state, output.tensor::<O>()?))
        })
    })
}

/// A causal convolution of each channel along the tokens, and then the steps, such as a bias and SiLU.
///
/// `x` and the output are batch x tokens x channels. The weights are taps x channels, and the last tap meets the newest
/// token. Those are F32, F16 or BF16. The state is sequences x (taps - 1) x channels: the inputs before these, the
/// oldest first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_short_convolution(
    context: *const millstone_context,
    x: millstone_tensor,
    weights: millstone_tensor,
    steps: *const millstone_step,
    step_count: usize,
    state: millstone_tensor,
    output: millstone_tensor,
    options: *const millstone_recurrence_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let Start { recurrence, state, output, spans } = unsafe { Start::new(context, options, [&state, &output]) }?;
        let (x, weights, state) = (x.input("x", &spans)?, weights.input("weights", &spans)?, state.tensor()?);
        let mut room = Steps::new();
        // SAFETY: the header's contract.
        let steps = unsafe { room.translate(steps, step_count, Target::new(&output, &spans)) }?;
        with_type!(X: floats = x => {
            let x = x.tensor::<X>()?;
            with_type!(W: floats = weights => {
                let weights = weights.matrix::<W>()?;
                with_type!(Y: floats = output => recurrence.short_convolution(x, weights, steps, state, output.tensor::<Y>()?))
            })
        })
    })
}
