//! Makes a size that the machine cannot hold an error, where the process would abort or be killed.

use std::{
    alloc::{GlobalAlloc, Layout},
    io::{self, Write},
    process,
};

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use mimalloc::MiMalloc;

#[cfg(not(test))]
#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// Refuses work that is sure to need more memory than the machine has. The system would grant it, and kill
/// the process once it was used.
pub fn ensure_room(least_bytes: f64, what: &str, advice: &str) -> Result<()> {
    match installed() {
        Some(installed) if least_bytes > installed as f64 => {
            let [least, installed] = [least_bytes as u64, installed].map(HumanBytes);
            bail!("{what} needs at least {least} of memory, but this machine has {installed}: {advice}")
        }
        _ => Ok(()),
    }
}

/// The bytes of the machine's memory.
#[cfg(unix)]
pub fn installed() -> Option<u64> {
    // SAFETY: `sysconf` takes no pointer, and answers a name that it does not know with -1.
    let [pages, size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    u64::try_from(pages).ok()?.checked_mul(size.try_into().ok()?)
}

/// Windows grants no memory that it cannot provide, so the allocator reports it.
#[cfg(not(unix))]
pub fn installed() -> Option<u64> {
    None
}

/// mimalloc, which ends the process with an error if the system refuses it memory.
///
/// glibc's allocator hands a step's freed tensors back to the system, and faulting them in again costs a
/// sixth of a step on the CPU.
pub struct Allocator;

// SAFETY: each call goes to mimalloc as it is, and none unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's duties are mimalloc's own, here and below.
        granted(unsafe { MiMalloc.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        granted(unsafe { MiMalloc.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as in `alloc`.
        granted(unsafe { MiMalloc.realloc(block, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        unsafe { MiMalloc.dealloc(block, layout) }
    }
}

fn granted(block: *mut u8, bytes: usize) -> *mut u8 {
    if block.is_null() {
        // Nothing here allocates. The lock keeps other threads from repeating the message.
        let mut out = io::stderr().lock();
        writeln!(out, "Error: the system has no memory for {bytes} more bytes: lower the sizes").ok();
        process::exit(1);
    }
    block
}
