//! ggml's tensors and their types.

use std::ffi::{CStr, c_int};

use millstone::Format;

use super::abi::{FLAG_COMPUTE, FLAG_OUTPUT, Object, RawTensor, TypeTraits};
use super::ggml;
use crate::view::View;

/// The number of a tensor's type. Files hold these, so no release changes them.
#[derive(Clone, Copy, PartialEq)]
pub struct Type(pub u32);

impl Type {
    pub const F32: Self = Self(0);
    pub const F16: Self = Self(1);
    pub const Q4_0: Self = Self(2);
    pub const Q8_0: Self = Self(8);
    pub const I32: Self = Self(26);
    pub const I64: Self = Self(27);
    pub const BF16: Self = Self(30);

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// The format that weights of this type are packed in, if they can be.
    pub fn format(self) -> Option<Format> {
        Format::from_gguf(self.0).ok().filter(|format| !matches!(format, Format::F64 | Format::I8))
    }

    pub fn traits(self) -> &'static TypeTraits {
        // SAFETY: the type is one of this release's, and the traits are constants.
        unsafe { &*(ggml().call.get_type_traits)(self.0) }
    }

    /// The values in a block, and its bytes. A plain number is a block of one.
    #[inline]
    pub fn block(self) -> (usize, usize) {
        match self {
            Self::F32 | Self::I32 => (1, 4),
            _ => (self.traits().block_len as usize, self.traits().block_bytes),
        }
    }

    #[inline]
    pub fn row_bytes(self, len: usize) -> usize {
        match self.block() {
            (1, bytes) => len * bytes,
            (block_len, bytes) => len / block_len * bytes,
        }
    }
}

/// A tensor that ggml has lent for `'g`, with all those that it names.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Tensor<'g>(&'g RawTensor);

/// The buffer that a tensor lies in.
pub struct Placement {
    pub buffer_type: Object,
    pub usage: c_int,
    pub bytes: usize,
}

impl<'g> Tensor<'g> {
    /// # Safety
    /// It must come from ggml. Its [view](Self::view) may be read or written only as far as ggml's call allows.
    pub unsafe fn new(raw: &'g RawTensor) -> Self {
        Self(raw)
    }

    /// The nodes of a graph, in an order in which they can run.
    ///
    /// # Safety
    /// ggml must have handed the graph over for `'g`.
    pub unsafe fn nodes_of(graph: Object) -> &'g mut [Self] {
        let call = &ggml().call;
        // SAFETY: those are as many pointers to tensors, none of them null.
        unsafe {
            match (call.graph_n_nodes)(graph) {
                ..=0 => &mut [],
                count => std::slice::from_raw_parts_mut((call.graph_nodes)(graph).cast(), count as usize),
            }
        }
    }

    fn at(raw: *const RawTensor) -> Option<Self> {
        // SAFETY: the pointer is a field of a lent tensor.
        unsafe { raw.as_ref() }.map(Self)
    }

    pub fn kind(self) -> Type {
        Type(self.0.kind)
    }

    /// The innermost first, which is the reverse of millstone's order.
    pub fn dims(self) -> [usize; 4] {
        self.0.dims.map(|len| len as usize)
    }

    /// Its memory. Before ggml has allocated that, only the sizes and strides mean anything.
    #[inline]
    pub fn view(self) -> View<'g> {
        // SAFETY: ggml keeps the tensor within its buffer, and the caller of `new` vouches for its use.
        unsafe { View::new(self.0.data, self.kind(), self.dims(), self.0.strides) }
    }

    pub fn name(self) -> &'g CStr {
        // SAFETY: ggml ends each name with a zero.
        unsafe { CStr::from_ptr(self.0.name.as_ptr()) }
    }

    /// The number of its operator, which differs between releases.
    pub fn op_number(self) -> usize {
        self.0.op as usize
    }

    pub fn op_name(self) -> &'static [u8] {
        // SAFETY: the operator is one of this release's, and its name is a literal.
        unsafe { CStr::from_ptr((ggml().call.op_name)(self.0.op)) }.to_bytes()
    }

    /// The name of its operator, or of the function if that is `UNARY` or `GLU`.
    pub fn function_name(self) -> &'static [u8] {
        // SAFETY: as above.
        unsafe { CStr::from_ptr((ggml().call.op_desc)(self.0)) }.to_bytes()
    }

    pub fn int(self, param: usize) -> i32 {
        self.0.params[param] as i32
    }

    pub fn float(self, param: usize) -> f32 {
        f32::from_bits(self.0.params[param])
    }

    pub fn optional_source(self, index: usize) -> Option<Self> {
        Self::at(self.0.sources[index])
    }

    pub fn source(self, index: usize) -> Self {
        self.optional_source(index).expect("ggml gives each operator the sources that it must have")
    }

    pub fn sources(self) -> impl Iterator<Item = Self> {
        self.0.sources.iter().filter_map(|&raw| Self::at(raw))
    }

    pub fn is_output(self) -> bool {
        self.0.flags & FLAG_OUTPUT != 0
    }

    pub fn is_leaf(self) -> bool {
        self.sources().next().is_none()
    }

    /// Whether it uses only the first so many sources and parameters.
    pub fn stays_within(self, sources: usize, params: usize) -> bool {
        self.0.sources[sources..].iter().all(|raw| raw.is_null())
            && self.0.params[params..].iter().all(|&word| word == 0)
    }

    /// Whether it has elements, and lies on a branch that was selected.
    pub fn is_wanted(self) -> bool {
        self.0.flags & FLAG_COMPUTE != 0 && !self.0.dims.contains(&0)
    }

    /// The tensor whose memory it has: itself, unless it is a view.
    pub fn root(self) -> Self {
        Self::at(self.0.view_source).unwrap_or(self)
    }

    /// What its buffer has attached to it.
    pub fn extra(self) -> Object {
        self.0.extra
    }

    pub fn placement(self) -> Option<Placement> {
        let (buffer, call) = (self.root().0.buffer, &ggml().call);
        // SAFETY: a tensor's buffer outlives its use.
        (!buffer.is_null()).then(|| unsafe {
            Placement {
                buffer_type: (call.backend_buffer_get_type)(buffer),
                usage: (call.backend_buffer_get_usage)(buffer),
                bytes: (call.backend_buffer_get_size)(buffer),
            }
        })
    }
}

impl PartialEq for Tensor<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}
