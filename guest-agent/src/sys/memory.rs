//! The C library's allocator.

/// What counts as a large allocation, unless a process has reason to choose otherwise.
pub const LARGE: i32 = 256 << 10;

/// Keeps small allocations on few pages that stay mapped, and returns `large` ones to the kernel when freed.
pub fn tune_allocator(large: i32) {
    let settings =
        [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, large), (libc::M_TRIM_THRESHOLD, 4 * large)];
    for (setting, value) in settings {
        // SAFETY: `mallopt` takes two integers, and no other thread exists yet.
        unsafe { libc::mallopt(setting, value) };
    }
}
