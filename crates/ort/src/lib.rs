//! `MillstoneExecutionProvider`, a plug-in for stock ONNX Runtime. `docs/onnxruntime.md` is its manual.

mod api;
mod claim;
mod factory;
mod kernel;
mod model;
mod provider;
mod threads;
