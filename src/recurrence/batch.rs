//! The sequences of a call: where each one's tokens lie, and which state is its own.

use core::ops::Range;

use crate::executor::Tasks;
use crate::types::{DataType, Error, Result};
use crate::view::{Axes, MAX_RANK};

/// What the caller says of them.
#[derive(Clone, Copy, Default)]
pub(super) struct Sequences<'a> {
    pub starts: Option<&'a [u32]>,
    pub slots: Option<&'a [u32]>,
}

/// The same, checked against a call's tensors.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    given: Sequences<'a>,
    pub count: usize,
    /// The batch and the tokens of the tensors.
    dims: [usize; 2],
}

pub(super) struct Sequence {
    /// Its index in the batch of the tensors.
    pub item: usize,
    pub tokens: Range<usize>,
    /// The index of its state.
    pub slot: usize,
}

impl<'a> Batch<'a> {
    pub fn new(given: Sequences<'a>, dims @ [items, tokens]: [usize; 2], states: usize) -> Result<Self> {
        if let Some(starts) = given.starts {
            Error::check_size("the batch of tensors whose tokens have starts", 1, items)?;
            let ends = starts.first().zip(starts.last()).map(|(&first, &last)| (first, last as usize));
            if ends != Some((0, tokens)) || !starts.is_sorted() {
                return Err(Error::InvalidArgument("token starts go from 0 to the number of tokens, and never fall"));
            }
        }
        let count = given.starts.map_or(items, |starts| starts.len() - 1);
        let Some(slots) = given.slots else {
            return Error::check_size("states, one for each sequence", count, states).map(|()| Self {
                given,
                count,
                dims,
            });
        };
        Error::check_size("state slots, one for each sequence", count, slots.len())?;
        match slots.iter().find(|&&slot| slot as usize >= states) {
            Some(&slot) => Err(Error::SlotOutOfRange { index: slot as usize, len: states }),
            None => Ok(Self { given, count, dims }),
        }
    }

    pub fn sequence(&self, index: usize) -> Sequence {
        let slot = self.given.slots.map_or(index, |slots| slots[index] as usize);
        match self.given.starts {
            Some(starts) => Sequence { item: 0, tokens: starts[index] as usize..starts[index + 1] as usize, slot },
            None => Sequence { item: index, tokens: 0..self.dims[1], slot },
        }
    }

    /// Of all sequences.
    pub fn tokens(&self) -> usize {
        self.dims[0].saturating_mul(self.dims[1])
    }

    /// The most that one sequence can have.
    pub fn most_tokens(&self) -> usize {
        self.dims[1]
    }

    /// Tasks whose last side is the sequences. Slots may repeat, so with those one task takes all sequences in turn,
    /// and no two threads meet on a state.
    pub fn tasks<const N: usize>(&self, mut totals: [usize; N], mut block: [usize; N], threads: usize) -> Tasks<N> {
        (totals[N - 1], block[N - 1]) = (self.count, if self.given.slots.is_some() { self.count } else { 1 });
        Tasks::new(totals, block, threads)
    }
}

pub(super) fn check_rank(rank: usize, tensors: &[&Axes]) -> Result<()> {
    match tensors.iter().all(|axes| axes.padded[..MAX_RANK - rank].iter().all(|axis| axis.len == 1)) {
        true => Ok(()),
        false => Err(Error::InvalidArgument("a recurrence's tensor has more dimensions than it should")),
    }
}

pub(super) fn check_types(tensors: &[DataType], state: DataType) -> Result<()> {
    match tensors.iter().all(|data| data.widens_to_f32()) && state == DataType::F32 {
        true => Ok(()),
        false => Err(Error::InvalidArgument("a recurrence's tensors are f32, f16 or bf16, and its state is f32")),
    }
}

/// Checks that a tensor has these dimensions, each of which has a name for errors.
pub(super) fn check_dims<const N: usize>(
    names: [&'static str; N],
    expected: [usize; N],
    found: [usize; N],
) -> Result<()> {
    (0..N).try_for_each(|axis| Error::check_size(names[axis], expected[axis], found[axis]))
}

/// The names of a tensor's dimensions.
macro_rules! dims_of {
    ($tensor:literal: $($dim:literal),*) => { [$(concat!("the ", $dim, " of ", $tensor)),*] };
}
pub(super) use dims_of;
