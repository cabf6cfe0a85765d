//! Packed weights.

use std::ffi::{c_char, c_void};
use std::ptr;

use millstone::{Format, Fp8, NBits, PackedWeights, Quantization, Scales, ZeroPoints, bf16, f16};

use crate::dispatch::{MILLSTONE_NAME_BYTES, name_of};
use crate::pointers::{self, answer, array, check, create, destroy, optional_text, required, reserves_room};
use crate::status::{Result, guard, millstone_status};
use crate::tensor::millstone_tensor;
use crate::types::{MILLSTONE_BF16, MILLSTONE_F16, MILLSTONE_U8};
use crate::view::{Input, Span};

/// An m x k matrix of weights in the layout that kernels read, or a stack of such experts. It owns its memory, unless
/// it borrows a saved record, and serves every n, both precisions and every context.
pub struct millstone_weights(pub(crate) Vec<PackedWeights>);

impl millstone_weights {
    pub(crate) fn single(&self) -> Result<&PackedWeights> {
        match &self.0[..] {
            [weights] => Ok(weights),
            _ => refuse!(MILLSTONE_INVALID_ARGUMENT, "a stack of experts is for `millstone_routed`"),
        }
    }
}

/// What 8-bit values stand for: `scale * (value - zero_point)`. Each vector has one entry in all, or one for each row.
#[repr(C)]
pub struct millstone_quantization {
    /// F32; if absent, 1.
    scales: millstone_tensor,
    /// I32; if absent, 0.
    zero_points: millstone_tensor,
}

impl millstone_quantization {
    /// Nothing, if both vectors are absent.
    #[inline(always)]
    pub(crate) fn translate(&self, outputs: &[Span]) -> Result<Option<Quantization<'_>>> {
        let scales = self.scales.optional_slice("scales", outputs)?;
        let zero_points = self.zero_points.optional_slice("zero_points", outputs)?;
        Ok((scales.is_some() || zero_points.is_some()).then_some(Quantization {
            scales: scales.unwrap_or(Quantization::NONE.scales),
            zero_points: zero_points.unwrap_or(Quantization::NONE.zero_points),
        }))
    }

    /// # Safety
    /// The header's contract, for `'a`.
    pub(crate) unsafe fn read<'a>(this: *const Self, outputs: &[Span]) -> Result<Quantization<'a>> {
        // SAFETY: the caller's promise is the same.
        let this = unsafe { pointers::optional(this, "quantization") }?;
        Ok(this.map_or(Ok(None), |this| this.translate(outputs))?.unwrap_or(Quantization::NONE))
    }
}

/// The weights of an ONNX MatMulNBits node, each `(quant - zero_point) * scale`. Its tensors have no gaps.
#[repr(C)]
pub struct millstone_nbits {
    /// The node's N.
    features: usize,
    /// The node's K.
    depth: usize,
    /// 2, 4 or 8.
    bits: usize,
    /// A power of two, from 16.
    block_size: usize,
    /// U8: features by blocks by bytes.
    quants: millstone_tensor,
    /// F32, F16 or BF16: features by blocks.
    scales: millstone_tensor,
    /// Absent for half the range; U8, packed like the quants; or floats, one for each scale.
    zero_points: millstone_tensor,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_nbits);

/// What `millstone_describe_weights` tells. For a stack, the format and the sizes are those of its first expert.
#[repr(C)]
pub struct millstone_weights_info {
    /// The format's name.
    format: [c_char; MILLSTONE_NAME_BYTES],
    /// m.
    features: usize,
    /// k.
    depth: usize,
    /// 1, unless it is a stack.
    experts: usize,
    /// The memory that it takes in all.
    bytes: usize,
}

fn scales(scales: Input<'_>) -> Result<Scales<'_>> {
    Ok(match scales.tag() {
        MILLSTONE_F16 => Scales::F16(scales.slice()?),
        MILLSTONE_BF16 => Scales::Bf16(scales.slice()?),
        _ => Scales::F32(scales.slice()?),
    })
}

unsafe fn named_format(name: *const c_char) -> Result<Format> {
    check(name, "format")?;
    // SAFETY: the header's contract.
    Ok(unsafe { optional_text(name, "format") }?.unwrap_or_default().parse()?)
}

unsafe fn pack(handle: *mut *mut millstone_weights, make: impl FnOnce() -> Result<PackedWeights>) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe { create(handle, "packed", || Ok(millstone_weights(vec![make()?]))) }
}

/// The bytes of a matrix in this format.
unsafe fn rows_of<'a>(format: Format, data: *const c_void, bytes: usize, [m, k]: [usize; 2]) -> Result<&'a [u8]> {
    let needed = format.row_bytes(k)?.saturating_mul(m);
    if bytes < needed {
        return refuse!(MILLSTONE_BUFFER_TOO_SHORT, "{m} x {k} weights of {format} take {needed} bytes, not {bytes}");
    }
    // SAFETY: the header's contract.
    unsafe { array(data.cast(), bytes, isize::MAX as usize, "data") }
}

unsafe fn from_bytes(format: Format, data: *const c_void, bytes: usize, m: usize, k: usize) -> Result<PackedWeights> {
    // SAFETY: the header's contract.
    Ok(PackedWeights::from_bytes(format, unsafe { rows_of(format, data, bytes, [m, k]) }?, m, k)?)
}

/// Packs an m x k matrix of F32, F64, F16 or BF16.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pack(
    weights: millstone_tensor,
    packed: *mut *mut millstone_weights,
) -> millstone_status {
    let make = || {
        let weights = weights.input("weights", &[])?;
        with_type!(T: [f32, f64, f16, bf16] = weights => PackedWeights::new(weights.matrix::<T>()?))
    };
    // SAFETY: the header's contract.
    unsafe { pack(packed, make) }
}

/// Packs an m x k matrix of I8 or U8. With null `quantization`, the values stand for themselves.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pack_integers(
    weights: millstone_tensor,
    quantization: *const millstone_quantization,
    packed: *mut *mut millstone_weights,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        pack(packed, || {
            let (weights, terms) = (weights.input("weights", &[])?, millstone_quantization::read(quantization, &[])?);
            with_type!(T: [i8, u8] = weights => PackedWeights::from_integers(weights.matrix::<T>()?, terms))
        })
    }
}

/// Packs rows as a GGUF or safetensors file holds them, at any alignment. `format` is a name such as "q4_k" or "bf16",
/// and `bytes` is the size of just these rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pack_bytes(
    format: *const c_char,
    data: *const c_void,
    bytes: usize,
    features: usize,
    depth: usize,
    packed: *mut *mut millstone_weights,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe { pack(packed, || from_bytes(named_format(format)?, data, bytes, features, depth)) }
}

/// `millstone_pack_bytes` for `depth` rows of `features` floats or i8, as GPT-2's Conv1D layers hold them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pack_transposed_bytes(
    format: *const c_char,
    data: *const c_void,
    bytes: usize,
    features: usize,
    depth: usize,
    packed: *mut *mut millstone_weights,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        pack(packed, || {
            let format = named_format(format)?;
            let data = rows_of(format, data, bytes, [depth, features])?;
            Ok(PackedWeights::from_transposed_bytes(format, data, features, depth)?)
        })
    }
}

/// `millstone_pack_bytes` for a GGUF type number, which is a `ggml_type`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pack_gguf(
    gguf_type: u32,
    data: *const c_void,
    bytes: usize,
    features: usize,
    depth: usize,
    packed: *mut *mut millstone_weights,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe { pack(packed, || from_bytes(Format::from_gguf(gguf_type)?, data, bytes, features, depth)) }
}

impl millstone_nbits {
    fn pack(&self) -> Result<PackedWeights> {
        let Self { features, depth, bits, block_size, .. } = *self;
        let zero_points = match self.zero_points.optional("zero_points", &[])? {
            None => ZeroPoints::Absent,
            Some(points) if points.tag() == MILLSTONE_U8 => ZeroPoints::Packed(points.slice()?),
            Some(points) => ZeroPoints::Floats(scales(points)?),
        };
        let (quants, scales) = (self.quants.input("quants", &[])?.slice()?, scales(self.scales.input("scales", &[])?)?);
        Ok(PackedWeights::from_nbits(NBits { features, depth, bits, block_size, quants, scales, zero_points })?)
    }
}

/// Packs the weights of an ONNX MatMulNBits node. Its `accuracy_level` 4 is `MILLSTONE_FAST`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pack_nbits(
    weights: *const millstone_nbits,
    packed: *mut *mut millstone_weights,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe { pack(packed, || check(weights, "weights").and_then(|()| pointers::options(weights, "weights")?.pack())) }
}

/// Packs an m x k matrix of E4M3 codes as U8, with a float scale for each tile in row-major order. A tile spans any
/// number of features, and k depths or a power of two from 32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pack_fp8(
    codes: millstone_tensor,
    tile_scales: millstone_tensor,
    tile_features: usize,
    tile_depth: usize,
    packed: *mut *mut millstone_weights,
) -> millstone_status {
    let make = || {
        let (codes, scales) = (codes.input("codes", &[])?.matrix()?, scales(tile_scales.input("tile_scales", &[])?)?);
        Ok(PackedWeights::from_fp8(Fp8 { codes, scales, tile_features, tile_depth })?)
    };
    // SAFETY: the header's contract.
    unsafe { pack(packed, make) }
}

/// Quantises an m x k matrix of F32, F16 or BF16 to "q4_0", "q8_0" or "i8", and packs it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_pack_quantized(
    format: *const c_char,
    weights: millstone_tensor,
    packed: *mut *mut millstone_weights,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        pack(packed, || {
            let (format, weights) = (named_format(format)?, weights.input("weights", &[])?);
            with_type!(T: floats = weights => PackedWeights::quantize_from(format, weights.matrix::<T>()?))
        })
    }
}

/// Moves `count` handles into one stack, for `millstone_routed`. No weights are copied. If it succeeds, the handles are
/// freed and their entries become null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_stack_experts(
    experts: *mut *mut millstone_weights,
    count: usize,
    stack: *mut *mut millstone_weights,
) -> millstone_status {
    // Clearing `stack` would lose a handle if it were one of the entries.
    if (experts.addr()..experts.wrapping_add(count).addr()).contains(&stack.addr()) {
        return guard(|| refuse!(MILLSTONE_OVERLAP, "`stack` lies within `experts`"));
    }
    // SAFETY: the header's contract. The handles are found to be distinct and not null before any is taken.
    unsafe {
        create(stack, "stack", || {
            let mut sorted = array(experts, count, u32::MAX as usize, "experts")?.to_vec();
            sorted.iter().try_for_each(|&handle| required(handle, "experts[i]")?.single().map(drop))?;
            sorted.sort_unstable();
            if count == 0 || sorted.windows(2).any(|pair| pair[0] == pair[1]) {
                return refuse!(MILLSTONE_INVALID_ARGUMENT, "a stack has at least one expert, and none twice");
            }
            let taken = (0..count).flat_map(|index| Box::from_raw(experts.add(index).replace(ptr::null_mut())).0);
            Ok(millstone_weights(taken.collect()))
        })
    }
}

/// Tells the format and the sizes of packed weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_describe_weights(
    weights: *const millstone_weights,
    info: *mut millstone_weights_info,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        answer(info, "info", || {
            let millstone_weights(all) = required(weights, "weights")?;
            Ok(millstone_weights_info {
                format: name_of(all[0].layout().format),
                features: all[0].features(),
                depth: all[0].depth(),
                experts: all.len(),
                bytes: all.iter().map(PackedWeights::bytes).sum(),
            })
        })
    }
}

/// Writes the dequantised weights of `features`, a vector of SIZE, one to each row: F64 for such weights, or else F32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_read_rows(
    weights: *const millstone_weights,
    features: millstone_tensor,
    rows: millstone_tensor,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let weights = unsafe { required(weights, "weights") }?.single()?;
        let rows = rows.output("rows", &[])?;
        let features = features.input("features", &[rows.span()])?.slice()?;
        with_type!(T: [f32, f64] = rows => weights.read_rows(features, rows.matrix::<T>()?))
    })
}

/// Frees weights that no call is using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_weights_free(weights: *mut millstone_weights) {
    // SAFETY: the header's contract.
    unsafe { destroy(weights) }
}
