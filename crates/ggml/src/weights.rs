//! A tensor that is packed where ggml allocated it, so that there is one copy of it.

use std::ops::{Deref, Range};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use memmap2::MmapRaw;
use millstone::{Format, PackedWeights, Packer, Result};

use crate::host::Tensor;
use crate::view::filled;

/// What a tensor's memory holds.
enum State {
    /// ggml's bytes, which may be arriving in pieces. The first product packs them.
    Open,
    /// Each of its matrices.
    Packed(Vec<PackedWeights>),
    /// ggml's bytes for good, because an operator reads or writes them where they lie.
    Plain,
}

pub struct Weights {
    memory: Arc<MmapRaw>,
    /// Where they start in that.
    offset: usize,
    shape: Shape,
    /// Several contexts may share a model, so a product holds the lock while it runs.
    state: RwLock<State>,
}

#[derive(Clone, Copy)]
struct Shape {
    format: Format,
    matrices: usize,
    features: usize,
    depth: usize,
    row_bytes: usize,
    /// Of one matrix.
    packed_len: usize,
}

impl Shape {
    fn of(tensor: Tensor<'_>) -> Option<Self> {
        let (format, [depth, features, outer @ ..]) = (tensor.kind().format()?, tensor.dims());
        let (row_bytes, packed_len) =
            (format.row_bytes(depth).ok()?, Packer::new().packed_len(format, features, depth).ok()?);
        let shape = Self { format, matrices: outer.iter().product(), features, depth, row_bytes, packed_len };
        // ggml lets only a leaf take more than its plain size.
        (shape.plain_len() > 0 && tensor.is_leaf() && tensor.view().is_contiguous()).then_some(shape)
    }

    fn plain_len(&self) -> usize {
        self.matrices * self.features * self.row_bytes
    }
}

/// The bytes that a tensor takes when it is packed, if it can be.
pub fn packed_len(tensor: Tensor<'_>) -> Option<usize> {
    Shape::of(tensor).map(|shape| shape.matrices * shape.packed_len)
}

/// A part of a buffer, which it keeps mapped.
struct Region(Arc<MmapRaw>, Range<usize>);

impl AsMut<[u8]> for Region {
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(self.1.end <= self.0.len());
        // SAFETY: it lies in the map. A region is made under its tensor's lock, and only the packed matrices keep theirs.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().add(self.1.start), self.1.len()) }
    }
}

/// A tensor's packed matrices, which stay so while this lives.
pub struct Matrices<'a>(RwLockReadGuard<'a, State>);

impl Deref for Matrices<'_> {
    type Target = [PackedWeights];

    fn deref(&self) -> &[PackedWeights] {
        if let State::Packed(matrices) = &*self.0 { matrices } else { &[] }
    }
}

impl Weights {
    pub fn new(tensor: Tensor<'_>, memory: &Arc<MmapRaw>) -> Option<Self> {
        let shape = Shape::of(tensor)?;
        let offset = tensor.view().span().start - memory.as_ptr().addr();
        Some(Self { memory: Arc::clone(memory), offset, shape, state: RwLock::new(State::Open) })
    }

    fn region(&self, range: Range<usize>) -> Region {
        Region(Arc::clone(&self.memory), self.offset + range.start..self.offset + range.end)
    }

    fn state(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn state_mut(&self) -> RwLockWriteGuard<'_, State> {
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// If packing fails, the bytes are kept as they are.
    fn pack(&self, state: &mut State, bytes: &[u8]) -> Result<()> {
        let Shape { format, features, depth, row_bytes, packed_len, .. } = self.shape;
        *state = State::Open;
        let matrices = bytes.chunks_exact(features * row_bytes).enumerate().map(|(index, rows)| {
            let region = self.region(index * packed_len..(index + 1) * packed_len);
            Packer::new().from_bytes_into(format, rows, features, depth, region)
        });
        let packed = matrices.collect::<Result<_>>();
        *state = State::Packed(packed.inspect_err(|_| self.region(0..bytes.len()).as_mut().copy_from_slice(bytes))?);
        Ok(())
    }

    /// Packs the bytes if they are all of the tensor's, and says so.
    pub fn pack_if_whole(&self, bytes: &[u8]) -> Result<bool> {
        let mut state = self.state_mut();
        let packs = bytes.len() == self.shape.plain_len() && !matches!(*state, State::Plain);
        if packs { self.pack(&mut state, bytes).map(|()| true) } else { Ok(false) }
    }

    /// The packed matrices, unless another operator needs the bytes plain.
    pub fn packed(&self) -> Result<Option<Matrices<'_>>> {
        let mut state = self.state();
        if matches!(*state, State::Open) {
            drop(state);
            let mut writable = self.state_mut();
            if matches!(*writable, State::Open) {
                let mut bytes = filled(0, self.shape.plain_len())?;
                bytes.copy_from_slice(self.region(0..self.shape.plain_len()).as_mut());
                self.pack(&mut writable, &bytes)?;
            }
            state = RwLockWriteGuard::downgrade(writable);
        }
        Ok(matches!(*state, State::Packed(_)).then_some(Matrices(state)))
    }

    /// Puts ggml's bytes back if they are packed.
    fn unpack(&self, state: &mut State) -> Result<()> {
        if let State::Packed(matrices) = state {
            let mut bytes = filled(0, self.shape.plain_len())?;
            self.read_rows(matrices, 0, &mut bytes)?;
            *state = State::Open;
            self.region(0..bytes.len()).as_mut().copy_from_slice(&bytes);
        }
        Ok(())
    }

    /// Lets the host write some of ggml's bytes.
    pub fn reopen(&self) -> Result<()> {
        self.unpack(&mut self.state_mut())
    }

    /// Lets the host overwrite all of them.
    pub fn forget(&self) {
        *self.state_mut() = State::Open;
    }

    /// Lets operators use ggml's bytes from now on.
    pub fn keep_plain(&self) -> Result<()> {
        let mut state = self.state_mut();
        self.unpack(&mut state).map(|()| *state = State::Plain)
    }

    /// Copies ggml's bytes from the address that they would have if they were not packed.
    pub fn read(&self, address: usize, to: &mut [u8]) -> Result<()> {
        let (start, row_bytes) = (address - self.memory.as_ptr().addr() - self.offset, self.shape.row_bytes);
        let state = self.state_mut();
        let State::Packed(matrices) = &*state else {
            to.copy_from_slice(self.region(start..start + to.len()).as_mut());
            return Ok(());
        };
        let (first, skipped) = (start / row_bytes, start % row_bytes);
        if skipped == 0 && to.len().is_multiple_of(row_bytes) {
            return self.read_rows(matrices, first, to);
        }
        let mut rows = filled(0, (skipped + to.len()).next_multiple_of(row_bytes))?;
        self.read_rows(matrices, first, &mut rows).map(|()| to.copy_from_slice(&rows[skipped..][..to.len()]))
    }

    /// Rows are counted through all the matrices.
    fn read_rows(&self, matrices: &[PackedWeights], mut row: usize, mut to: &mut [u8]) -> Result<()> {
        let Shape { features, row_bytes, .. } = self.shape;
        while !to.is_empty() {
            let (first, bytes);
            first = row % features;
            let count = (features - first).min(to.len() / row_bytes);
            (bytes, to) = to.split_at_mut(count * row_bytes);
            matrices[row / features].read_bytes(first..first + count, bytes)?;
            row += count;
        }
        Ok(())
    }
}
