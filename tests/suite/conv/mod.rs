//! Convolution and pooling.

mod case;
mod convolutions;
mod depthwise;
mod errors;
mod large_windows;
mod pooling;
mod same_bits;
mod tensor;
