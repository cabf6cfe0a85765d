//! What decodes codebooks and trits, in [words](super::words).

use core::arch::x86_64::*;

/// The least fractions of 256 whose first base-3 digit is 1, and 2.
const THIRDS: [u8; 2] = [86, 171];

/// [`Words::lookup_pairs`](crate::generic::words::Words::lookup_pairs). A permute looks among 64 entries, and each higher
/// bit of the index halves the candidates. That is several times as fast as a gather.
///
/// # Safety
/// The CPU must have AVX-512BW.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]
pub(super) unsafe fn pairs_512(indices: __m512i, table: &[u16]) -> __m512i {
    let (mut found, parts) = ([indices; 8], table.as_chunks::<128>().0);
    // SAFETY: the caller vouches for the CPU, and a part is four registers.
    unsafe {
        let (bit, mut count) = (_mm512_set1_epi16(64), parts.len());
        let (lower, upper) = (_mm512_testn_epi16_mask(indices, bit), _mm512_test_epi16_mask(indices, bit));
        for part in 0..count {
            let [a, b, c, d] = parts[part].as_ptr().cast::<[__m512i; 4]>().read_unaligned();
            // Lanes outside a permute's mask keep their index for the next, which saves a blend.
            found[part] = permute(permute(indices, lower, a, b), upper, c, d);
        }
        for level in 0..parts.len().ilog2() {
            let is_odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128 << level));
            count /= 2;
            for part in 0..count {
                found[part] = _mm512_mask_blend_epi16(is_odd, found[2 * part], found[2 * part + 1]);
            }
        }
    }
    found[0]
}

/// `vpermi2w` under a mask. Compilers take two of its intrinsics apart, into permutes and blends.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn permute(mut indices: __m512i, mask: __mmask32, first: __m512i, second: __m512i) -> __m512i {
    // SAFETY: it touches only these registers.
    unsafe {
        core::arch::asm!(
            "vpermi2w {}{{{}}}, {}, {}", inout(zmm_reg) indices, in(kreg) mask, in(zmm_reg) first, in(zmm_reg) second,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    indices
}

/// [`Words::trits`](crate::generic::words::Words::trits).
///
/// # Safety
/// The CPU must have AVX-512BW.
#[inline(always)]
pub(super) unsafe fn trits_512(bytes: __m512i, powers: u32) -> __m512i {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        let (powers, odd_bytes) = (_mm512_set1_epi32(powers as i32), _mm512_set1_epi16(!0xff));
        let odd = _mm512_mullo_epi16(_mm512_and_si512(bytes, odd_bytes), powers);
        let fractions = select_512(odd, odd_bytes, _mm512_mullo_epi16(bytes, powers));
        let ones = _mm512_cmpge_epu8_mask(fractions, _mm512_set1_epi8(THIRDS[0] as i8));
        let twos = _mm512_cmpge_epu8_mask(fractions, _mm512_set1_epi8(THIRDS[1] as i8));
        _mm512_mask_mov_epi8(_mm512_maskz_mov_epi8(ones, _mm512_set1_epi8(1)), twos, _mm512_set1_epi8(2))
    }
}

/// The same in 256 bits.
///
/// # Safety
/// The CPU must have AVX2.
#[inline(always)]
pub(super) unsafe fn trits_256(bytes: __m256i, powers: u32) -> __m256i {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        // Comparisons are signed, so they need the top bits inverted. Multiplying by an odd number keeps that so.
        let bytes = _mm256_xor_si256(bytes, _mm256_set1_epi8(i8::MIN));
        let (powers, odd_bytes) = (_mm256_set1_epi32(powers as i32), _mm256_set1_epi16(!0xff));
        let odd = _mm256_mullo_epi16(_mm256_and_si256(bytes, odd_bytes), powers);
        let fractions = _mm256_or_si256(odd, _mm256_andnot_si256(odd_bytes, _mm256_mullo_epi16(bytes, powers)));
        let ones = _mm256_cmpgt_epi8(fractions, _mm256_set1_epi8(((THIRDS[0] - 1) ^ 0x80) as i8));
        let twos = _mm256_cmpgt_epi8(fractions, _mm256_set1_epi8(((THIRDS[1] - 1) ^ 0x80) as i8));
        _mm256_abs_epi8(_mm256_add_epi8(ones, twos))
    }
}

/// The bits of `ones` where the mask has ones, and those of `zeros` elsewhere. Given a constant mask, compilers would
/// make two instructions of this.
///
/// # Safety
/// The CPU must have AVX-512.
#[inline(always)]
pub(super) unsafe fn select_512(ones: __m512i, mask: __m512i, zeros: __m512i) -> __m512i {
    // SAFETY: the caller vouches for the CPU.
    unsafe { _mm512_ternarylogic_epi32::<0xe4>(ones, zeros, mask) }
}
