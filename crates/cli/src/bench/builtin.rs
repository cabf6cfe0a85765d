//! The layers that are timed when the user names none.

use millstone::Format;

use super::matrix::Matrix;

/// Name, m and k, and the format that such a layer is usually shipped in. Every depth is a multiple of 256, so that any
/// block format fits.
const LAYERS: &[(&str, usize, usize, Format)] = &[
    ("bert-base attention", 768, 768, Format::F32),
    ("bert-base up", 3072, 768, Format::F32),
    ("bert-base down", 768, 3072, Format::F32),
    ("whisper-base up", 2048, 512, Format::F32),
    ("resnet-50 3x3", 256, 2304, Format::F32),
    ("resnet-50 classifier", 1000, 2048, Format::F32),
    ("llama-1b key", 512, 2048, Format::Q8_0),
    ("llama-1b up", 8192, 2048, Format::Q4_0),
    ("llama-8b query", 4096, 4096, Format::Q4_K),
    ("llama-8b value", 1024, 4096, Format::Q6_K),
];

/// Each in its own format, unless one is given for all.
pub fn layers(format: Option<Format>) -> Vec<Matrix<'static>> {
    LAYERS.iter().map(|&(name, m, k, own)| Matrix::new(name.into(), format.unwrap_or(own), m, k)).collect()
}
