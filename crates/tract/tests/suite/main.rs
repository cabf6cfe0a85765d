//! Small graphs on millstone and on plain tract: what is recognised, and that the outputs agree either way.

mod attention;
#[cfg(feature = "command")]
mod command;
mod graph;
mod images;
mod layers;
mod quantized;
mod random;
mod support;
