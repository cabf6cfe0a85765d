//! The layers that are timed when the user names none.

use millstone::Format;

use super::matrix::Matrix;

/// Name, m and k. Every depth is a multiple of 256, so that block formats fit.
const LAYERS: &[(&str, usize, usize)] = &[
    ("bert-base attention", 768, 768),
    ("bert-base up", 3072, 768),
    ("bert-base down", 768, 3072),
    ("whisper-base up", 2048, 512),
    ("resnet-50 3x3", 256, 2304),
    ("resnet-50 classifier", 1000, 2048),
    ("llama-1b key", 512, 2048),
    ("llama-1b up", 8192, 2048),
    ("llama-8b query", 4096, 4096),
];

pub fn layers(format: Format) -> Vec<Matrix<'static>> {
    LAYERS.iter().map(|&(name, m, k)| Matrix::new(name.into(), format, m, k)).collect()
}
