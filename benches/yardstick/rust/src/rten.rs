//! rten-gemm, with weights packed beforehand for more than one token.

use rten_gemm::{BlockQuantizedGemm, BlockQuantizedMatrix, ComputeMode, GemmExecutor, GemmInputA, GemmInputB};
use rten_tensor::{Contiguous, Matrix, NdTensorView};

use crate::abi::Job;
use crate::case::Case;

pub fn prepare(c: &'static Case) -> Option<Job> {
    let (m, k, n) = (c.m, c.k, c.n);
    if c.y_strides != [m, 1] {
        return None;
    }
    macro_rules! job {
        ($x:ty, $w:ty, $y:ty, $matrix:expr, $pack:expr) => {{
            let gemm = GemmExecutor::<$x, $w, $y>::new();
            let w = $matrix;
            let packed = $pack.then(|| gemm.prepack_b(w));
            Some(Box::new(move || {
                let x =
                    GemmInputA::Unpacked(Matrix::from_slice_with_strides([n, k], c.x::<$x>(), c.x_strides).unwrap());
                let w = packed.as_ref().map_or(GemmInputB::Unpacked(w), GemmInputB::Packed);
                gemm.gemm(c.y(), x, w, Default::default()).unwrap();
            }) as Job)
        }};
    }
    match c.kind() {
        "sgemm" => job!(
            f32,
            f32,
            f32,
            Matrix::from_slice_with_strides([m, k], c.w::<f32>(), c.w_strides).ok()?.transposed(),
            false
        ),
        "f32" => job!(f32, f32, f32, Matrix::from_data([m, k], c.w::<f32>()).transposed(), n > 1),
        "i8" => job!(u8, i8, i32, Matrix::from_data([m, k], c.w::<i8>()).transposed(), n > 1),
        "q4_0" if c.x_strides == [k, 1] => prepare_q4(c),
        _ => None,
    }
}

fn prepare_q4(c: &'static Case) -> Option<Job> {
    let (m, k, n) = (c.m, c.k, c.n);
    let blocks = || c.w::<u8>().chunks(18);
    let scales: Vec<f32> = blocks().map(|b| tract_data::prelude::f16::from_le_bytes([b[0], b[1]]).to_f32()).collect();
    let nibble = |b: &[u8], i: usize| b[2 + i % 16] >> (i / 16 * 4) & 15;
    let quants: Vec<u8> =
        blocks().flat_map(|b| (0..16).map(move |i| nibble(b, 2 * i) | nibble(b, 2 * i + 1) << 4)).collect();
    let quants = Contiguous::new(NdTensorView::from_data([m, k / 32, 16], &*quants.leak()))?;
    let scales = Contiguous::new(NdTensorView::from_data([m, k / 32], &*scales.leak()))?;
    let w = BlockQuantizedMatrix::new(quants, scales, 4).ok()?;
    let (gemv, gemm) =
        (BlockQuantizedGemm::new().with_compute(ComputeMode::Int8), GemmExecutor::<f32, f32, f32>::new());
    Some(Box::new(move || {
        if n <= 8 {
            gemv.batched_gemm_uninit(c.y(), NdTensorView::from_data([n, 1, k], c.x::<f32>()), w).unwrap();
        } else {
            let x = GemmInputA::Unpacked(Matrix::from_data([n, k], c.x::<f32>()));
            gemm.gemm(c.y(), x, GemmInputB::BlockQuantized(w), Default::default()).unwrap();
        }
    }))
}
