//! Buffers for results. A large one comes fresh from the system, and faulting it in a small page at a
//! time can take as long as computing it.

use rayon::prelude::*;

use super::float::Float;

const HUGE_PAGE: usize = 2 << 20;

pub fn zeros<F: Float>(elements: usize) -> Vec<F> {
    let per_page = HUGE_PAGE / size_of::<F>();
    if elements < 2 * per_page {
        return vec![F::zero(); elements];
    }
    let mut buffer = room_for(elements);
    // Each page is first touched by one thread. The tasks that follow interleave their rows.
    buffer.par_extend(rayon::iter::repeat_n(F::zero(), elements).with_min_len(per_page / 2));
    buffer
}

/// An empty buffer, for a result whose every element will be written into its spare capacity. Zeroing it
/// first would cost a pass, and would leave its lines in the wrong core's cache.
pub fn room_for<F>(elements: usize) -> Vec<F> {
    #[cfg_attr(not(target_os = "linux"), expect(unused_mut))]
    let mut buffer = Vec::with_capacity(elements);
    #[cfg(target_os = "linux")]
    if elements * size_of::<F>() >= 2 * HUGE_PAGE {
        prefer_huge_pages(buffer.spare_capacity_mut());
    }
    buffer
}

/// Linux is often set to give huge pages only on request. If it refuses, small ones serve.
#[cfg(target_os = "linux")]
fn prefer_huge_pages<T>(buffer: &mut [T]) {
    use std::ffi::{c_int, c_void};

    const MADV_HUGEPAGE: c_int = 14;
    unsafe extern "C" {
        fn madvise(start: *mut c_void, bytes: usize, advice: c_int) -> c_int;
    }
    let start = buffer.as_mut_ptr().cast::<u8>();
    let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
    let bytes = size_of_val(buffer).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    // SAFETY: the range is empty or lies in `buffer`, and this advice changes neither its contents nor
    // who may touch it.
    unsafe { madvise(start.wrapping_add(skipped).cast(), bytes, MADV_HUGEPAGE) };
}
