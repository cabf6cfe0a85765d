//! Convolution and pooling.

mod case;
mod convolutions;
mod depthwise;
mod errors;
mod pooling;
mod same_bits;
mod tensor;
