//! Small graphs: what is recognised, and what they give. `../differential` holds random ones to ONNX Runtime.

mod as_written;
mod attention;
#[cfg(feature = "command")]
mod command;
mod graph;
mod images;
mod layers;
mod loading;
mod quantized;
mod random;
mod support;
