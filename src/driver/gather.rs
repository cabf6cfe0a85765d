//! Activations that lie in no matrix, such as the im2col rows of a convolution. The call makes them as they are needed.

use core::ops::Range;

use crate::view::{RawMatrix, Room};

/// What a [`Gather`] can make at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    /// The most features in a task, unless a tile has more.
    pub task_features: usize,
    /// Threads do not cut a task into fewer tokens than this.
    pub least_tokens: usize,
    /// The most tokens in a task: whole tiles.
    pub task_tokens: usize,
    /// The most tokens that are wanted together: whole tiles.
    pub tokens: usize,
    /// The workspace that this takes, which stands in for staged activations.
    pub bytes: usize,
}

/// The activations that a kernel is about to read.
pub(crate) struct Wanted {
    pub item: usize,
    /// All tokens of the task.
    pub task: Range<usize>,
    /// Whether the workspace has yet to serve those tokens of this item.
    pub is_new: bool,
    pub tokens: Range<usize>,
    /// One segment. A task takes them in order.
    pub depth: Range<usize>,
}

/// The source of a call's activations.
pub(crate) trait Gather {
    /// A row for each token, in the kernel's form. The workspace is the thread's own, and nothing else writes to it.
    fn rows<'a>(&'a self, wanted: &Wanted, workspace: Room<'a>) -> RawMatrix<'a>;
}
