//! [`Lanes`] for AVX2 and AVX-512, and the memory accesses that the routines' loops add to it.

use std::arch::x86_64::*;

use tensorkiln_ir::kernel::Dot;
use tensorkiln_lanes::{Lanes, Read};

/// Lanes that live in registers. A value of the type proves that the processor has them.
///
/// Each unsafe method needs the lanes that it names to be valid for the access, at any alignment.
pub trait Vectors: Lanes + Copy {
    /// The number of lanes.
    const LANES: usize;
    /// The bytes of one vector.
    const BYTES: usize = 4 * Self::LANES;

    /// Lane `k` becomes lane `(k & kept) ^ flipped`.
    fn shuffle(&self, value: Self::Vector, kept: usize, flipped: usize) -> Self::Vector;
    fn first_lane(&self, value: Self::Vector) -> f32;

    /// Claims that the processor has the instructions.
    unsafe fn assume() -> Self;
    unsafe fn load(&self, from: *const u8) -> Self::Vector;
    unsafe fn read(&self, read: Read, from: *const u8) -> Self::Vector;
    /// The word at `from` in every lane.
    unsafe fn broadcast(&self, from: *const u8) -> Self::Vector;
    unsafe fn store(&self, to: *mut u8, value: Self::Vector);
    /// The first `count` lanes, at most all of them, and zeros.
    unsafe fn load_first(&self, from: *const u8, count: usize) -> Self::Vector;
    /// Stores the first `count` lanes, at most all of them.
    unsafe fn store_first(&self, to: *mut u8, value: Self::Vector, count: usize);
}

/// Defines methods whose bodies are intrinsics of the type's instruction set.
macro_rules! methods {
    ($($name:ident($($argument:ident: $ty:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(&self, $($argument: $ty),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe { $body }
        }
    )*};
}

/// As `methods`, for accesses.
macro_rules! accesses {
    ($($name:ident($($argument:ident: $ty:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(&self, $($argument: $ty),*) -> $result {
            // SAFETY: `self` proves the instructions, and the caller vouches for the memory.
            unsafe { $body }
        }
    )*};
}

#[derive(Clone, Copy)]
pub struct Avx2(());

type Y = __m256;

impl Avx2 {
    methods! {
        int(a: Y) -> __m256i = _mm256_castps_si256(a);
        back(a: __m256i) -> Y = _mm256_castsi256_ps(a);
        first(count: usize) -> __m256i =
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    }
}

const AVX2: Avx2 = Avx2(());

impl Lanes for Avx2 {
    type Vector = Y;
    type Mask = Y;

    methods! {
        float(value: f32) -> Y = _mm256_set1_ps(value);
        bits(bits: u32) -> Y = _mm256_set1_ps(f32::from_bits(bits));
        add(a: Y, b: Y) -> Y = _mm256_add_ps(a, b);
        sub(a: Y, b: Y) -> Y = _mm256_sub_ps(a, b);
        mul(a: Y, b: Y) -> Y = _mm256_mul_ps(a, b);
        div(a: Y, b: Y) -> Y = _mm256_div_ps(a, b);
        mul_add(a: Y, b: Y, c: Y) -> Y = _mm256_fmadd_ps(a, b, c);
        min(a: Y, b: Y) -> Y = _mm256_min_ps(b, a);
        max(a: Y, b: Y) -> Y = _mm256_max_ps(b, a);
        less(a: Y, b: Y) -> Y = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        equal(a: Y, b: Y) -> Y = _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
        select(mask: Y, yes: Y, no: Y) -> Y = _mm256_blendv_ps(no, yes, mask);
        and(a: Y, b: Y) -> Y = _mm256_and_ps(a, b);
        or(a: Y, b: Y) -> Y = _mm256_or_ps(a, b);
        add_integers(a: Y, b: Y) -> Y = AVX2.back(_mm256_add_epi32(AVX2.int(a), AVX2.int(b)));
        sub_integers(a: Y, b: Y) -> Y = AVX2.back(_mm256_sub_epi32(AVX2.int(a), AVX2.int(b)));
        shift_left(a: Y, count: u32) -> Y =
            AVX2.back(_mm256_sll_epi32(AVX2.int(a), _mm_cvtsi32_si128(count as i32)));
        shift_right(a: Y, count: u32) -> Y =
            AVX2.back(_mm256_sra_epi32(AVX2.int(a), _mm_cvtsi32_si128(count as i32)));
        to_float(a: Y) -> Y = _mm256_cvtepi32_ps(AVX2.int(a));
        // Only the routines for processors with VNNI ask for a dot of four bytes.
        dot(dot: Dot, sum: Y, a: Y, b: Y) -> Y = {
            let (sum, a, b) = (AVX2.int(sum), AVX2.int(a), AVX2.int(b));
            AVX2.back(match dot {
                Dot::I16 => _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)),
                Dot::U8I8Halves => _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b)),
                _ => _mm256_dpbusd_avx_epi32(sum, a, b),
            })
        };
    }
}

impl Vectors for Avx2 {
    const LANES: usize = 8;

    methods! {
        shuffle(value: Y, kept: usize, flipped: usize) -> Y = {
            let numbers = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            let kept = _mm256_and_si256(numbers, _mm256_set1_epi32(kept as i32));
            _mm256_permutevar8x32_ps(value, _mm256_xor_si256(kept, _mm256_set1_epi32(flipped as i32)))
        };
        first_lane(value: Y) -> f32 = _mm256_cvtss_f32(value);
    }

    unsafe fn assume() -> Self {
        AVX2
    }

    accesses! {
        load(from: *const u8) -> Y = _mm256_loadu_ps(from.cast());
        read(read: Read, from: *const u8) -> Y = match read {
            Read::Words => AVX2.load(from),
            Read::Broadcast => AVX2.broadcast(from),
            Read::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
            Read::BF16 => AVX2.back(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())))),
            Read::U8 => AVX2.back(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))),
            Read::I8 => AVX2.back(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))),
        };
        broadcast(from: *const u8) -> Y = _mm256_set1_ps(from.cast::<f32>().read_unaligned());
        store(to: *mut u8, value: Y) -> () = _mm256_storeu_ps(to.cast(), value);
        load_first(from: *const u8, count: usize) -> Y = _mm256_maskload_ps(from.cast(), AVX2.first(count));
        store_first(to: *mut u8, value: Y, count: usize) -> () =
            _mm256_maskstore_ps(to.cast(), AVX2.first(count), value);
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(());

type Z = __m512;

impl Avx512 {
    methods! {
        int(a: Z) -> __m512i = _mm512_castps_si512(a);
        back(a: __m512i) -> Z = _mm512_castsi512_ps(a);
    }
}

const AVX512: Avx512 = Avx512(());

impl Lanes for Avx512 {
    type Vector = Z;
    type Mask = __mmask16;

    methods! {
        float(value: f32) -> Z = _mm512_set1_ps(value);
        bits(bits: u32) -> Z = _mm512_set1_ps(f32::from_bits(bits));
        add(a: Z, b: Z) -> Z = _mm512_add_ps(a, b);
        sub(a: Z, b: Z) -> Z = _mm512_sub_ps(a, b);
        mul(a: Z, b: Z) -> Z = _mm512_mul_ps(a, b);
        div(a: Z, b: Z) -> Z = _mm512_div_ps(a, b);
        mul_add(a: Z, b: Z, c: Z) -> Z = _mm512_fmadd_ps(a, b, c);
        min(a: Z, b: Z) -> Z = _mm512_min_ps(b, a);
        max(a: Z, b: Z) -> Z = _mm512_max_ps(b, a);
        less(a: Z, b: Z) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b);
        equal(a: Z, b: Z) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b);
        select(mask: __mmask16, yes: Z, no: Z) -> Z = _mm512_mask_blend_ps(mask, no, yes);
        and(a: Z, b: Z) -> Z = _mm512_and_ps(a, b);
        or(a: Z, b: Z) -> Z = _mm512_or_ps(a, b);
        add_integers(a: Z, b: Z) -> Z = AVX512.back(_mm512_add_epi32(AVX512.int(a), AVX512.int(b)));
        sub_integers(a: Z, b: Z) -> Z = AVX512.back(_mm512_sub_epi32(AVX512.int(a), AVX512.int(b)));
        shift_left(a: Z, count: u32) -> Z =
            AVX512.back(_mm512_sll_epi32(AVX512.int(a), _mm_cvtsi32_si128(count as i32)));
        shift_right(a: Z, count: u32) -> Z =
            AVX512.back(_mm512_sra_epi32(AVX512.int(a), _mm_cvtsi32_si128(count as i32)));
        to_float(a: Z) -> Z = _mm512_cvtepi32_ps(AVX512.int(a));
        // Only the routines for processors with VNNI ask for a dot of four bytes.
        dot(dot: Dot, sum: Z, a: Z, b: Z) -> Z = {
            let (sum, a, b) = (AVX512.int(sum), AVX512.int(a), AVX512.int(b));
            AVX512.back(match dot {
                Dot::I16 => _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)),
                Dot::U8I8Halves => _mm512_add_epi16(sum, _mm512_maddubs_epi16(a, b)),
                _ => _mm512_dpbusd_epi32(sum, a, b),
            })
        };
    }
}

impl Vectors for Avx512 {
    const LANES: usize = 16;

    methods! {
        shuffle(value: Z, kept: usize, flipped: usize) -> Z = {
            let numbers = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let kept = _mm512_and_si512(numbers, _mm512_set1_epi32(kept as i32));
            _mm512_permutexvar_ps(_mm512_xor_si512(kept, _mm512_set1_epi32(flipped as i32)), value)
        };
        first_lane(value: Z) -> f32 = _mm512_cvtss_f32(value);
    }

    unsafe fn assume() -> Self {
        AVX512
    }

    accesses! {
        load(from: *const u8) -> Z = _mm512_loadu_ps(from.cast());
        read(read: Read, from: *const u8) -> Z = match read {
            Read::Words => AVX512.load(from),
            Read::Broadcast => AVX512.broadcast(from),
            Read::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
            Read::BF16 => AVX512.back(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())))),
            Read::U8 => AVX512.back(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))),
            Read::I8 => AVX512.back(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))),
        };
        broadcast(from: *const u8) -> Z = _mm512_set1_ps(from.cast::<f32>().read_unaligned());
        store(to: *mut u8, value: Z) -> () = _mm512_storeu_ps(to.cast(), value);
        load_first(from: *const u8, count: usize) -> Z =
            _mm512_maskz_loadu_ps(((1u32 << count) - 1) as u16, from.cast());
        store_first(to: *mut u8, value: Z, count: usize) -> () =
            _mm512_mask_storeu_ps(to.cast(), ((1u32 << count) - 1) as u16, value);
    }
}
